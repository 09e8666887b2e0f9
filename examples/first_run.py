from pathlib import Path

from attestream import Ledger

path = Path(__file__).with_name("incident.jsonl")
ledger = Ledger()

with ledger.run("Summarise the incident", role="analyst", export="incidents", max_tool_calls=5) as run:
    with run.tool("read_file", input={"path": path.name}) as call:
        call.output = lines = path.read_text().splitlines()
    run.step("drafted the summary", output=f"The incident has {len(lines)} events.")
    run.finish("Two causes found.")

record = ledger.get_run(run.id)
print(record.stop_reason, record.completion_claim, record.step_count, record.trace_file)
