from attestream import BoundExceeded, Ledger
from attestream.testing import RecordingLedger


def tidy(ledger: Ledger, paths: list[str]) -> None:
    with ledger.run(paths, max_tool_calls=2) as run:
        for path in paths:
            with run.tool("archive", input=path):
                ...
        run.finish("Archived.")


ledger = RecordingLedger()
try:
    tidy(ledger, ["a", "b", "c"])
except BoundExceeded:
    [run] = ledger.runs()
    print(run.stop_reason, [step["status"] for step in ledger.steps(run.id)])
