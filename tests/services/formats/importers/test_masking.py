import json

from msgspec import Raw

from attestream_contracts.api.queries import ReadLines
from attestream_contracts.log.kind import Event
from attestream_services.formats.importers.reading import masked_event
from tests.support.amplifier import capture
from tests.support.episteme import change, history
from tests.support.history import started, step, stopped

KEY = "sk-" + "a1" * 12


async def log(ledger):
    return b"".join(
        [page async for page, _ in ledger.client.pages(ledger.name, ReadLines(content=True))]
    ).decode()


def test_masking_changes_secrets_and_nothing_else():
    def masked(data):
        return bytes(masked_event(Event("x.y", "run/r", Raw(data))).data).decode()

    assert masked('{"a": 1.50, "b": "\\u00e9"}') == '{"a": 1.50, "b": "\\u00e9"}'
    numbers = f"[1.50,1e400,-0,{'9' * 5000}]"
    found = masked(f'{{"n":{numbers},"password":1234,"step_id":"{KEY}"}}')
    assert found == f'{{"n":{numbers},"password":"[masked]","step_id":"{KEY}"}}'


async def test_every_format_is_masked_and_can_be_imported_again(ledger, other_ledger, save, tmp_path):
    await other_ledger.emit(
        *(started("open", input=KEY, labels={"api_key": KEY}), step("open", "call", input={"password": KEY})),
        *(started("done"), stopped("done", summary=f"Used {KEY}.")),
    )
    traces = [save(f"{run}.trace.md", await other_ledger.trace(run)) for run in ("open", "done")]
    save("history.jsonl", history(change(1, reason=f"The key {KEY} was leaked.")))
    save("capture.jsonl", capture("s", ("prompt:submit", {"prompt": KEY}), ("other:event", {"text": KEY})))
    assert [report.status for report in await ledger.take(tmp_path)] == ["imported"] * 4
    assert [report.status for report in await ledger.take(tmp_path)] == ["unchanged"] * 4
    stored = await log(ledger)
    assert KEY not in stored
    masked = {json.loads(line)["subject"] for line in stored.splitlines() if "[masked]" in line}
    assert masked == {"run/open", "run/done", "run/s", "profile/default"}
    assert [report.status for report in await other_ledger.take(*traces)] == ["unchanged"] * 2
