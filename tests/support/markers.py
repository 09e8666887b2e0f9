"""Events of every type, with a distinct marker in each field that can hold what a person said."""

import json
import re

from tests.support import claims, spans
from tests.support.history import axis_changed, configured, event, policy_changed

MARK = "zqmark"


def markers_in(text):
    return set(re.findall(rf"{MARK}\w+", text if isinstance(text, str) else json.dumps(text)))


class Marks:
    """`marks.output` is a word that nothing else holds, and that says where it was put."""

    def __init__(self, owner):
        self._owner, self._count = owner, 0

    def __getattr__(self, field):
        self._count += 1
        return f"{MARK}{self._owner}{field.replace('_', '')}{self._count}"

    def own(self):
        return {self.key: self.value}


def marked_run(run, **start):
    marks = Marks(run)

    def of(type, **data):
        return event(f"run.{type}", f"run/{run}", data | marks.own())

    said = {"input": {"ask": marks.input}, "task": marks.task, "context": [marks.context]}
    nested = {"budget": {"max_steps": 9, **marks.own()}, "export": marks.own()}
    missing = [marks.missing, {"label": marks.label, "reason": marks.reason}]
    report = {"summary": {"found": marks.summary}, "result": {"error": marks.result}}
    contract = (
        {"input": marks.input} if start.get("parent", {}).get("relation") == "continues" else said | nested
    )
    return [
        of("started", **contract, profile="default", **start)
        | {"specversion": "1.0", "note": marks.attribute},
        of(
            "step",
            name="ask",
            step_id="s",
            kind="model",
            input=marks.input,
            usage={"input_tokens": 3, **marks.own()},
        ),
        of("step", name="ask", step_id="s", output=marks.output),
        of("step", name="grep", kind="tool", status="failed", input={"q": marks.input}, error=marks.error),
        of("approval_requested", approval_id="a", tool="pay", input={"to": marks.input}),
        of("approval_decided", approval_id="a", decision="reject", reason=marks.reason),
        of("approval_requested", approval_id="b", tool="pay", input={"to": marks.input}),
        of("approval_withdrawn", approval_id="b", reason=marks.reason),
        of("alive"),
        of("gap", count=1),
        of("lost", last_seq=10),
        of("cancel_requested", reason=marks.reason),
        of("stopped", reason=f"failed {marks.reason}", claim=marks.claim, missing=missing, **report),
        event("x.note", f"run/{run}", marks.own()),
        of("annotated", note=marks.note, score=0.5, labels={"reviewed": "yes"}),
    ]


def marked_tree(root, **start):
    """A parent, a run that it spawned, and its continuation."""
    return [
        *marked_run(root, **start),
        *marked_run(f"{root}child", parent={"run": root, "relation": "spawned"}),
        *marked_run(f"{root}next", parent={"run": root, "relation": "continues"}),
    ]


def marked_spans(owner, attributes=None, **fields):
    marks = Marks(owner)
    said = {"input.value": marks.input, "output.value": marks.output, marks.key: marks.value}
    return [
        spans.agent(1, attributes=said | (attributes or {}), **fields),
        spans.answer(2, 1, text=marks.answer, attributes={"input.value": marks.prompt}, **fields),
        spans.tool(3, 1, {"input.value": marks.arguments}, **spans.raised("KeyError", marks.error), **fields),
    ]


def marked_logs(owner):
    """Log records of the model call of `marked_spans`."""
    marks = Marks(owner)
    return [
        spans.log_record(2, "gen_ai.user.message", {"content": marks.prompt}, attributes=marks.own()),
        spans.log_record(2, "gen_ai.choice", {"message": {"content": marks.answer}}),
    ]


def marked_others(owner, namespace, run):
    """The chains that hold no run. The proposals are made by `run`."""
    marks = Marks(owner)
    finding = {
        "claim": marks.claim,
        "evidence": [{"source": marks.source, "capturedAt": 1, "quote": marks.quote}],
    }
    writes = claims.insert("a", namespace, **finding, **marks.own()), claims.insert("b", namespace)
    retraction = claims.retract("b", namespace) | {"reason": marks.reason}
    research = claims.output(*writes, retraction, namespace=namespace) | {"gaps": [marks.gap]}
    why = {"reason": marks.reason, "evidence_refs": [marks.reference]}
    events = [
        claims.opened("i", marks.text),
        claims.observed("m", marks.text, marks.sender, about=["i"]),
        claims.resolved("i", "m", {"sender": marks.sender}),
        claims.reopened("i", reason=marks.reason),
        claims.proposed("p", research, task={"question": marks.question}, run=run),
        claims.decided("p", reason=marks.reason),
        claims.proposed(
            "q", claims.output(claims.insert("c", "other", claim=marks.claim), namespace=namespace), run=run
        ),
        axis_changed(new_value=f"confidence={marks.value}", old_value=marks.value, **why),
        policy_changed(new_content=marks.content, old_content=marks.content, **why),
        configured(blocked_models=[]) | {"data": {"changes": {"blocked_models": []}, "reason": marks.reason}},
        event("hold.placed", "hold/h", {"labels": ["case=1"], "reason": marks.reason}),
        event("hold.released", "hold/h", {"reason": marks.reason}),
        event("x.note", "notes/n"),
    ]
    return [each | {"data": each["data"] | marks.own()} for each in events]


def marked_events(owner, namespace):
    marks = Marks(f"{owner}log")
    logged = {name: {"events": [getattr(marks, name)]} for name in ("input", "output", "attributes")}
    logged |= {"trace_id": spans.TRACE, "span_id": f"{2:016x}", **marks.own()}
    return [
        *marked_others(f"{owner}other", namespace, owner),
        *marked_tree(owner),
        *spans.events(*marked_spans(f"{owner}span")),
        event("otel.log", f"otel/{spans.TRACE}", logged),
        event("otel.lost", f"otel/{spans.TRACE}", {"last_seq": 4, **Marks(f"{owner}lost").own()}),
        event(
            "run.annotated", f"otel/{spans.TRACE}", {"span_id": f"{1:016x}", "note": Marks(owner).spannote}
        ),
    ]
