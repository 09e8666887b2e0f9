"""Tiinex's side of the format, written from its documented rules. It shares no code with the product."""

import base64
import hashlib
import json
import re
from datetime import datetime, timedelta
from urllib.parse import unquote

FOOTER = "# Continuity Integrity"
HEADINGS = [
    *(f"## {name}" for name in ("Metadata", "Request Contract Summary", "Final Output", "Quick Read")),
    *(f"## {name}" for name in ("At a Glance", "Outcome", "Recent Steps", "Technical Details")),
    *(f"### {name} Preview" for name in ("Request Contract", "Runtime Tool Ledger")),
    *(f"### {name}" for name in ("Usage Summary", "Evidence Basis", "Runtime Decision Summary")),
    *(f"### {name}" for name in ("Runtime Fingerprint", "Iteration Metrics Preview", "Child Trace Preview")),
    "### Raw Child Output",
]
_LINE_END = "[\n\r\u2028\u2029]"
_TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


def _prepared(text):
    return re.sub(r"[ \t]+$", "", re.sub(r"\r\n?", "\n", text), flags=re.M).rstrip()


def _sha(text):
    return base64.b64encode(hashlib.sha256(text.encode()).digest(), b"-_").decode()[:43]


def v1(text):
    lines = _prepared(text).split("\n")
    trimmed = [line.strip() for line in lines]
    return _sha("\n".join(lines[: trimmed.index(FOOTER)] if FOOTER in trimmed else lines))


def v2(text):
    return _sha(re.sub(r"(?<=\n  - Value: )\S+\Z", "", _prepared(text)))


def state(text):
    """What the reader takes: the first heading with a fence, even in the middle of a line."""
    found = re.search(rf"## Traceable State\s+```json(.*?){_LINE_END}```{_LINE_END}", text, re.S)
    return json.loads(found[1])


def accept(text, path=None):
    """Assert all that the reader, the panel and the validator demand, and return the state."""
    block = state(text)
    assert block["schema"] == "tiinex.traceable-state.v1"
    _check_panel(block["snapshot"])
    if "result" in block:
        _check_surfaces(block["result"])
    _check_structure(text)
    _check_parent(text, block.get("result", {}), path)
    return block


def accept_file(path):
    return accept(path.read_bytes().decode(), path)


def _check_panel(snapshot):
    assert isinstance(snapshot["header"]["modelLabel"], str)
    assert isinstance(snapshot["header"]["toolsetNames"], list)
    assert snapshot["header"]["agentName"]
    assert datetime.fromisoformat(snapshot["startedAt"])
    assert datetime.fromisoformat(snapshot["updatedAt"])
    for status in (snapshot["status"], *snapshot["statusHistory"]):
        assert status["phase"] in ("idle", "running", "completed", "warning", "error")
        assert status["message"]
    assert all(item["label"] for item in snapshot["requestSummary"])
    for tool in snapshot["recentTools"]:
        assert tool["callId"]
        assert tool["toolName"]
        assert tool["phase"] in ("running", "success", "deferred", "failure")


def _check_surfaces(result):
    assert isinstance(result["request"], dict)
    assert isinstance(result["finalSummary"], str)
    for name in ("steps", "toolCalls", "expectedButMissing", "opaqueDelegations", "allowedToolNames"):
        assert isinstance(result[name], list)
    assert {"stopReason", "completionClaim", "traceStatus"} <= result.keys()


def _check_structure(text):
    lines = [line.strip() for line in text.splitlines()]
    assert lines[0] == "# Continuity Context"
    header = text.partition("\n---\n")[0]
    assert re.search(rf"^- Current\n(  - .*\n)*  - Created At: {_TIME}$", header, re.M)
    for schema in re.findall(r"Schema: (.*)", header):
        assert re.fullmatch(r"\[[\w.]+\]\(\)", schema)
    for heading in (*HEADINGS, "## Traceable State", FOOTER):
        assert lines.count(heading) == 1, heading
    footer = rf"\n---\n\n{FOOTER}\n\n- sha256-base64url-c14n-v2\n  - Towards: self\n  - Value: (\S{{43}})\n\Z"
    assert re.search(footer, text)[1] == v2(text)


def _check_parent(text, result, path):
    header = text.partition("\n---\n")[0]
    block = rf"^- Parent\n  - Parent Schema: .+\n  - Created At: {_TIME}\n  - Trace: \[.+\]\((\S+)\)$"
    link = re.search(block, header, re.M)
    if result:
        assert result.get("parentTracePath") == (link and unquote(link[1]))
    if "parentTraceChecksumSha256" in result:
        assert link
    if link and path:
        parent = (path.parent / unquote(link[1])).read_bytes().decode()
        assert result.get("parentTraceChecksumSha256", v1(parent)) == v1(parent)


def upstream_file(
    name, *, minute=0, origin="c:\\work\\traces", parent=None, running=False, tools=(), **result
):
    """A file as Tiinex writes one. `tools` are the snapshot's `recentTools`."""
    start = datetime.fromisoformat("2026-05-01T08:00:00.125Z") + timedelta(minutes=minute)
    started, updated = (f"{at.isoformat()[:23]}Z" for at in (start, start + timedelta(seconds=30)))
    shown = [{"label": "User Input", "value": "Hej", "title": "Hej, världen"}]
    if parent:
        shown.append({"label": "Parent Trace", "value": parent, "title": f"[{parent}]({parent})"})
    block = {
        "schema": "tiinex.traceable-state.v1",
        "snapshot": {
            "header": {"agentName": "Leo", "modelLabel": "Model One"},
            "requestSummary": shown,
            "recentTools": list(tools),
            "startedAt": started,
            "updatedAt": updated,
            "evidenceFile": {"filePath": f"{origin}\\{name}"} if origin else {},
        },
    }
    if not running:
        block["result"] = {
            "request": {"userInput": "Hej, världen"},
            "model": {"id": "model-1"},
            "steps": [{"id": "step-1", "intent": "Answered.", "status": "completed"}],
            "stopReason": "completed",
            "completionClaim": "complete",
            "traceStatus": "trace-supported",
            "finalSummary": "Klart.",
            **({"parentTracePath": parent} if parent else {}),
            **result,
        }
    return (
        f"# Leo Evidence\n\n## Metadata\n\n- Run Id: {started}\n\n## Final Output\n\n"
        f"## Traceable State\n\n```json\n{json.dumps(block, indent=2, ensure_ascii=False)}\n```\n"
    )
