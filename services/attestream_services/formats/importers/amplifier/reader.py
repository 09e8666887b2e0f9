"""A capture as runs: one under its session's id, and a continuation for the lines after each ending.

What a line becomes depends only on the lines before it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from more_itertools import split_after
from msgspec import Raw

from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import raw, text_of, whole_characters
from attestream_contracts.log.kind import Event
from attestream_contracts.log.subjects import NAME_RULE, is_name
from attestream_contracts.runs.events import StepKind, StepStatus
from attestream_contracts.times import parse_time
from attestream_services.formats.importers.amplifier.layout import METADATA, SESSION_LABEL, session_of
from attestream_services.formats.importers.amplifier.lines import Json, Line, read_lines
from attestream_services.formats.importers.reading import Capture, Problem, Reading, Source, Unreadable
from attestream_services.formats.saved import printable

_METADATA_KIND = ("context-intelligence", "1.0.0")
_CORES_SCHEMA = "amplifier.log"
_EVENT_NAME = re.compile(rb'"event"\s*:\s*"[\w-]+:')
_CORES_LOG = "Amplifier's own log, which is no capture; import context-intelligence/events.jsonl instead"
SOURCE = "amplifier"
_OPENINGS = ("session:start", "session:fork", "session:resume")
_ENDINGS = ("session:end", "session:cancelled")
_ITERATIONS = ("provider:request", "orchestrator:iteration_start")
_METADATA_LABELS = ("workspace", "recipe_name", "recipe_step")
_Numbered = Iterator[tuple[int, Event]]
Mapped = tuple[str, Json]
"""An event's type and its data."""
_AMOUNT = re.compile(r"(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[Ee]-\d+)?", re.ASCII)
_COUNT = re.compile(r"\d{1,15}(?:\.0+)?", re.ASCII)
_WENT_WELL = ("ok", "success", "completed")
_TURN_STATUSES: dict[str | None, StepStatus] = {"error": "failed", **dict.fromkeys(_WENT_WELL, "completed")}


def recognises(source: Source) -> bool:
    if session_of(source.path):
        return True
    if b'"session_id"' not in source.content or not _EVENT_NAME.search(source.content):
        return False
    return any("session_id" in line.data | line.envelope for line in read_lines(source.content)[0])


def read(source: Source) -> Reading:
    lines, unfinished = read_lines(source.content)
    notes = [f"line {unfinished} is unfinished, and waits for the next import"] if unfinished else []
    causes = [(line.number, line.fault) for line in lines if line.fault]
    faults = [Problem(f"line {n} was left out: {cause}; restore or delete it", n) for n, cause in causes]
    sound = [line for line in lines if not line.fault]
    if not sound:
        return Reading(notes=notes, left_out=faults)
    if as_object(sound[0].envelope.get("schema")).get("name") == _CORES_SCHEMA:
        return Reading(notes=[_CORES_LOG])
    if not sound[0].time:
        raise Unreadable("no line has a `timestamp`, so its events cannot be placed in time")
    metadata = _metadata(source)
    if metadata is None:
        notes.append(f"its {METADATA} is damaged, and was passed over")
    session, parent = _ids(source, sound, metadata or {})
    numbered = list(_events(session, parent, metadata or {}, [line for line in lines if not line.stray]))
    return Reading(
        events=[event for _, event in numbered],
        lines={event.id: number for number, event in numbered},
        capture=Capture(parent, frozenset(parse_time(line.time).key for line in sound)),
        notes=notes,
        left_out=faults,
    )


def _metadata(source: Source) -> Json | None:
    """None if it is damaged. Its status and times are never used: a crash leaves them wrong."""
    content = source.beside(METADATA) if session_of(source.path) else None
    if content is None:
        return {}
    try:
        metadata = json.loads(whole_characters(content.decode()))
    except (ValueError, RecursionError):
        return None
    if not isinstance(metadata, dict):
        return None
    if (kind := (metadata.get("format"), metadata.get("version"))) != _METADATA_KIND:
        found, known = (" ".join(map(str, each)) for each in (kind, _METADATA_KIND))
        raise Unreadable(
            f"the {METADATA} beside it has the format and version {quoted(found)}, and only {known!r} "
            "is understood; upgrade attestream"
        )
    return metadata


def _ids(source: Source, lines: Sequence[Line], metadata: Json) -> tuple[str, str | None]:
    """The session's id, and its parent's."""
    session_id = printable(session_of(source.path) or "") or _only_session(lines)
    own = [line for line in lines if line.data.get("session_id", session_id) == session_id] or lines
    openings = (line for line in own if line.name.startswith("session:"))
    parent = first_text(own, "parent_id") or first_text(openings, "parent") or text(metadata, "parent_id")
    for name in filter(None, (session_id, parent)):
        if not is_name(name):
            raise Unreadable(f"the session id {quoted(name)} cannot be a run's id, which is {NAME_RULE}")
    return session_id, None if parent == session_id else parent


def _only_session(lines: Sequence[Line]) -> str:
    """Of a capture that was taken out of its folder."""
    named = {name: line.number for line in reversed(lines) if (name := text(line.data, "session_id"))}
    if not named:
        raise Unreadable("no line has a `data.session_id`; import it from its session's folder")
    first, *others = sorted(named, key=named.__getitem__)
    if others:
        raise Unreadable(
            f"line {named[others[0]]} is of the session {quoted(others[0])}, and those before it of "
            f"{quoted(first)}; give each capture a file of its own"
        )
    return first


def _events(session: str, spawner: str | None, metadata: Json, lines: Sequence[Line]) -> _Numbered:
    """Each event with the number of its line. Only a start may change when the capture grows."""
    parent = spawner and {"run": spawner, "relation": "spawned"}
    for number, part in enumerate(split_after(lines, lambda line: line.name in _ENDINGS), 1):
        run_id = session if number == 1 else f"{session}.{number}"
        start = _start(session, metadata, part) | present(parent=parent)
        for line, suffix, (event_type, data) in _run(part, start):
            event = Event(event_type, f"run/{run_id}", raw(data), line.id + suffix, SOURCE, raw(line.time))
            yield line.number, event
        parent = {"run": run_id, "relation": "continues"}


def first_text(lines: Iterable[Line], *names: str) -> str | None:
    return next(filter(None, (text(line.data, *names) for line in lines)), None)


def _start(session: str, metadata: Json, lines: Sequence[Line]) -> Json:
    labels = {key: text(metadata, key) or text(lines[0].envelope, key) for key in _METADATA_LABELS}
    prompts = (line for line in lines if line.name in ("prompt:submit", "execution:start"))
    return present(
        input=first_text(prompts, "prompt"),
        role=text(metadata, "agent_name"),
        labels=present(**labels) | {SESSION_LABEL: session},
        imported=present(format=SOURCE, working_dir=text(metadata, "working_dir")),
    )


def _run(lines: Sequence[Line], start: Json) -> Iterator[tuple[Line, str, Mapped]]:
    """Each line is one event. One that the line only implies has a suffix to its id."""
    first, steps = lines[0], Steps()
    if first.name in _OPENINGS:
        yield first, "", ("run.started", start | {"imported": _kept(first, first.data) | start["imported"]})
        lines = lines[1:]
    else:
        yield first, "-start", ("run.started", start)
    for line in lines:
        if line.fault:
            yield line, "", ("run.gap", {"count": 1})
            continue
        if ended := steps.ended_by(line):
            yield line, "-end", ended
        rest = dict(line.data)
        event_type, data = steps.take(line, rest)
        yield line, "", (event_type, data | {"imported": _kept(line, rest)})


def _kept(line: Line, rest: Json) -> Json:
    return line.envelope | {"event": line.name, "data": rest}


@dataclass
class _Step:
    id: str
    name: str
    kind: StepKind
    status: StepStatus = "attempted"

    @classmethod
    def of_tool(cls, line: Line) -> "_Step":
        return cls(line.id, text(line.data, "tool_name") or "unnamed tool", "tool")

    def entry(self, **fields: object) -> Mapped:
        own = {"step_id": self.id, "name": self.name, "kind": self.kind, "status": self.status}
        return "run.step", own | present(**fields)


class Steps:
    def __init__(self) -> None:
        self._response: object = None
        """The answer to the latest prompt, once there is one."""
        self._prompt: object = None
        self._iteration: _Step | None = None
        self._turn_is_over = False
        self._calls: dict[str, _Step] = {}
        self._calls_without_id: list[_Step] = []

    def ended_by(self, line: Line) -> Mapped | None:
        """No line closes an iteration, but the next of the same turn shows that it was gone through."""
        if line.name in _ITERATIONS and (before := self._iteration) and not self._turn_is_over:
            before.status = "completed"
            return before.entry()
        return None

    def take(self, line: Line, rest: Json) -> Mapped:
        """`rest` is a copy of the line's data, from which the fields that have a name here are removed."""
        match line.name:
            case name if name in _ITERATIONS:
                return self._iterate(line)
            case name if name in _ENDINGS:  # Amplifier takes no status for a success. We do not.
                reason = "user_cancelled" if name == "session:cancelled" else text(rest, "status")
                return "run.stopped", present(reason=reason or "unknown", summary=self._response)
            case "llm:response":
                return _model_call(line, rest)
            case "tool:pre":
                return self._open_call(line, rest)
            case "tool:post" | "tool:error":
                return self._close_call(line, rest)
            case "orchestrator:complete" if self._iteration:
                self._iteration.status = _TURN_STATUSES.get(text(rest, "status"), "attempted")
                self._turn_is_over = True
                return self._iteration.entry()
            case "prompt:complete":
                self._response, self._turn_is_over = rest.get("response"), True
                if self._iteration:
                    return self._iteration.entry(output=rest.pop("response", None))
            case "prompt:submit" | "execution:start":
                self._prompt, self._iteration, self._response = rest.get("prompt", self._prompt), None, None
            case "session:resume" | "execution:end":
                self._turn_is_over = True
            case "cancel:requested" | "user:interrupt":
                self._turn_is_over = True
                return "run.cancel_requested", {"via": "amplifier"}
        own_type = f"x.amplifier.{line.name}"
        child = text(rest, "sub_session_id", "child_session_id")
        return own_type if is_name(own_type) else "x.amplifier", present(child=child)

    def _iterate(self, line: Line) -> Mapped:
        number = _count(line.data.get("iteration"))
        self._iteration = _Step(line.id, "iteration" if number is None else f"iteration {number}", "note")
        prompt, self._prompt, self._turn_is_over = self._prompt, None, False
        return self._iteration.entry(input=prompt)

    def _open_call(self, line: Line, rest: Json) -> Mapped:
        call = _Step.of_tool(line)
        if call_id := text(rest, "tool_call_id"):
            self._calls[call_id] = call
        else:
            self._calls_without_id.append(call)
        return call.entry(input=rest.pop("tool_input" if "tool_input" in rest else "input", None))

    def _close_call(self, line: Line, rest: Json) -> Mapped:
        call = self._call_closed_by(line) or _Step.of_tool(line)
        result = rest.pop("result", None)
        outcome = as_object(result)
        failed = line.name == "tool:error" or outcome.get("success") is False or outcome.get("error")
        call.status = "failed" if failed or call.status == "failed" else "completed"
        child = text(as_object(outcome.get("output")), "session_id") if call.name == "delegate" else None
        elapsed_ms = _amount(rest.get("duration_ms"))
        return call.entry(output=result, error=rest.pop("error", None), elapsed_ms=elapsed_ms, child=child)

    def _call_closed_by(self, line: Line) -> _Step | None:
        if call_id := text(line.data, "tool_call_id"):
            return self._calls.get(call_id)
        waiting, name = self._calls_without_id, text(line.data, "tool_name")
        return next((waiting.pop(n) for n, call in enumerate(waiting) if name in (None, call.name)), None)


def present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def text(data: Json, *names: str) -> str | None:
    """The first of these fields that holds any text."""
    return next((value for name in names if isinstance(value := data.get(name), str) and value), None)


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _model_call(line: Line, rest: Json) -> Mapped:
    status: StepStatus = "completed" if rest.get("status") in (None, *_WENT_WELL) else "failed"
    step = _Step(line.id, text(rest, "model", "provider") or "unnamed model", "model", status)
    output = None
    if "content" in as_object(rest.get("raw")):
        rest["raw"] = dict(rest["raw"])
        output = rest["raw"].pop("content")
    usage, elapsed_ms = _usage(as_object(rest.get("usage"))), _amount(rest.get("duration_ms"))
    return step.entry(model=text(rest, "model"), output=output, usage=usage or None, elapsed_ms=elapsed_ms)


def _usage(usage: Json) -> Json:
    """Amplifier's input tokens leave out what was written to the cache or read from it. Ours do not."""
    parts = [_count(usage.get(f"{part}_tokens")) for part in ("input", "cache_write", "cache_read")]
    known = [part for part in parts if part is not None]
    return present(
        input_tokens=sum(known) if known else None,
        output_tokens=_count(usage.get("output_tokens")),
        cached_tokens=parts[-1],
        cache_write_tokens=parts[1] or None,
        reasoning_tokens=_count(usage.get("reasoning_tokens")),
        cost_usd=_amount(usage.get("cost_usd")),
    )


def _count(value: object) -> int | None:
    digits = text_of(raw(value))
    return int(digits.partition(".")[0]) if _COUNT.fullmatch(digits) else None


def _amount(value: object) -> Raw | None:
    """A number, also one that was written as a string, with its own digits."""
    digits = text_of(raw(value))
    return Raw(digits) if _AMOUNT.fullmatch(digits) else None
