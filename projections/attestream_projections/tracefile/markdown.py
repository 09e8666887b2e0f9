"""A trace as Markdown, in which a run's text must never read as the file's own structure.

Tiinex finds the state block even in the middle of a line, and ends lines at more characters than
Markdown does. So all of a run's text is escaped, and not only kept from the start of a line.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import quote

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from attestream_contracts.jsontext import encode, nests_deeper, raw
from attestream_contracts.runs.failures import duration_ms
from attestream_contracts.runs.views import RunView
from attestream_projections.tracefile.state import agent_name, instant, preview, request_summary, state_of
from attestream_projections.tracefile.trace import STATE_KEY, Step, Trace, decode_step, summary_text

MAX_INDENTED_LEVELS = 24
"""A run or step that nests deeper is written on one line, or its indentation would dwarf its content."""

_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\ufeff]")
_MARKUP = re.compile(r"[\\`#<\[]|~(?=~)")
# None of these is part of JSON's own syntax, so each stands inside a string, where \uXXXX means the same.
_UNSAFE_IN_JSON = re.compile("[`\x7f-\x9f\u2028\u2029]|#(?=[#\\s])")


def inline(text: str) -> str:
    """As part of one line."""
    return _escaped(" ".join(text.split()))


def block(text: str) -> str:
    """As a quotation, with its line breaks."""
    return "\n".join(f"> {_no_underline(_escaped(line))}".rstrip() for line in text.splitlines())


def _indented(value: object, level: int = 0) -> Iterator[str]:
    """JSON as `msgspec.json.format` writes it, in pieces. An iterator stands for an array of any length."""
    newline = "\n" + "  " * level
    if isinstance(value, Iterator):
        brackets, members = "[]", (("", item) for item in value)
    elif type(value) is dict and level < 2:
        brackets, members = "{}", ((f'"{key}": ', item) for key, item in value.items())
    else:
        text = encode(value)
        if not nests_deeper(text, MAX_INDENTED_LEVELS):
            text = msgspec.json.format(text, indent=2)
        yield _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text.decode()).replace(
            "\n", newline
        )
        return
    separator = brackets[0]
    for key, item in members:
        yield f"{separator}{newline}  {key}"
        yield from _indented(item, level + 1)
        separator = ","
    yield newline + brackets[1] if separator == "," else brackets


def _escaped(line: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _CONTROLS.sub("\ufffd", line))


def _no_underline(line: str) -> str:
    """A row of `-` or `=` would make a heading of the line above it, also in a nested quotation."""
    return f"\\{line.strip()}" if line.strip() and not line.strip("-=> \t") else line


# Tiinex's validator refuses a bare schema name, and a link to a repository that the user has not cloned.
_SCHEMA = "[tiinex.runtime.trace.v1]()"

# Of a run and of its usage, as the first release wrote them. Nothing is ever added here.
_FIRST_FIELDS = {
    *("id", "chain", "state", "started_at", "stopped_at", "updated_at", "role", "model", "profile", "labels"),
    *("stop_reason", "completion_claim", "trace_status", "reported", "summary", "result", "missing"),
    *(
        "cancel",
        "parent",
        "relation",
        "label",
        "trace_file",
        "contract",
        "inherited",
        "overridden",
        "carried",
    ),
    *("depth_left", "profile_at_start", "profile_at_stop", "attachments", "step_count", "events_dropped"),
    *("usage", "usage_by_model", "flags"),
    *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "cost_usd"),
}

# The validator expects all nine headings. A copy of the state block under them would double the file.
_TECHNICAL_DETAILS = {
    "Request Contract Preview": "See attestream.run.contract in the state block.",
    "Runtime Tool Ledger Preview": "See attestream.steps in the state block.",
    "Usage Summary": "See attestream.run.usage in the state block.",
    "Evidence Basis": "Not recorded.",
    "Runtime Decision Summary": "Not recorded.",
    "Runtime Fingerprint": "Not recorded.",
    "Iteration Metrics Preview": "Not recorded.",
    "Child Trace Preview": "See attestream.steps in the state block.",
    "Raw Child Output": "Not recorded.",
}


def render(trace: Trace, steps: Callable[[], Iterator[bytes]]) -> Iterator[str]:
    """All but the footer, in pieces, none of which grows with the run. `steps` starts over at each call.

    No line ends in a space or a carriage return, so Tiinex's checksums cover the text as it is.
    """
    yield "\n\n".join(filter(None, _opening(trace)))
    for number, step in enumerate(map(decode_step, steps())):
        yield ("\n" if number else "\n\n") + _bullets([_step(step)])
    if trace.run.missing:
        missing = (f"{item.kind}: {item.label}. {item.reason or ''}" for item in trace.run.missing)
        yield f"\n\n## Expected But Missing\n\n{_bullets(missing)}"
    yield "\n\n## Technical Details"
    yield from (f"\n\n### {heading}\n\n{text}" for heading, text in _TECHNICAL_DETAILS.items())
    yield "\n\n## Traceable State\n\n```json\n"
    whole = asdict(trace) | {"run": _run_state(trace.run), "steps": map(Raw, steps())}
    yield from _indented(state_of(trace, lambda: map(decode_step, steps())) | {STATE_KEY: whole})
    yield "\n```"


def _run_state(run: RunView) -> Raw:
    """A field that files have not always had is left out while it is empty, so no final file changes."""

    def given(fields: dict[str, object]) -> dict[str, object]:
        return {name: value for name, value in fields.items() if value or name in _FIRST_FIELDS}

    by_model = {model: given(asdict(usage)) for model, usage in run.usage_by_model.items()}
    fields = {name: value for name, value in asdict(run).items() if value is not msgspec.UNSET}
    fields.pop("has_failed_step", None)  # older runs have it too, and the steps say as much
    return raw(given(fields | {"usage": given(asdict(run.usage)), "usage_by_model": by_model}))


def _opening(trace: Trace) -> Iterator[str]:
    run = trace.run
    yield from ("# Continuity Context", "\n".join(_header(trace)), "---")
    yield f"# {inline(preview(agent_name(run)))} Evidence"
    yield from ("## Metadata", _metadata(trace))
    yield from ("## Request Contract Summary", _facts(dict(request_summary(trace))))
    yield from ("## Final Output", block(summary_text(run)) if run.stopped_at else "_Pending._")
    yield "# Traceable Subagent Result"
    yield from ("## Quick Read", _quick_read(run))
    yield from ("## At a Glance", _at_a_glance(run))
    yield from ("## Outcome", _outcome(run))
    yield from ("## Recent Steps", _left_out(trace))


def _header(trace: Trace) -> Iterator[str]:
    if (link := trace.parent) and link.path:
        yield "- Parent"
        yield f"  - Parent Schema: {_SCHEMA}"
        yield f"  - Created At: {_created_at(link.started_at)}"
        yield f"  - Trace: [{link.path.rpartition('/')[2]}]({quote(link.path)})"
    yield "- Current"
    yield f"  - Current Schema: {_SCHEMA}"
    yield f"  - Created At: {_created_at(trace.run.started_at)}"


def _created_at(time: str) -> str:
    return instant(time)[:19].replace("T", " ")


def _bullets(items: Iterable[str]) -> str:
    """Each item begins with words of ours, so that the run's text cannot choose what kind of line it is."""
    return "\n".join(f"- {inline(item)}" for item in items)


def _facts(facts: Mapping[str, object]) -> str:
    return _bullets(f"{name}: {value}" for name, value in facts.items() if value not in (None, ""))


def _metadata(trace: Trace) -> str:
    run = trace.run
    return _facts(
        {
            "Run Id": run.id,
            "Namespace": trace.namespace,
            "Started At": instant(run.started_at),
            "Updated At": instant(run.updated_at),
            "Role": run.role,
            "Model": run.model,
            "Labels": ", ".join(f"{key}={value}" for key, value in run.labels.items()),
        }
    )


def _quick_read(run: RunView) -> str:
    return _facts(
        {
            "State": run.state,
            "Took": None if (took := duration_ms(run)) is None else f"{took / 1000:.1f}s",
            "Concluded": preview(summary_text(run)),
            "Missing": preview("; ".join(item.label for item in run.missing)),
        }
    )


def _at_a_glance(run: RunView) -> str:
    return _facts(
        {
            "Steps": run.step_count,
            "Input Tokens": run.usage.input_tokens or None,
            "Output Tokens": run.usage.output_tokens or None,
            "Cost (USD)": run.usage.cost_usd or None,
            "Unpriced Calls": run.usage.unpriced_calls or None,
            "Events Dropped": run.events_dropped or None,
            "Flags": ", ".join(run.flags),
        }
    )


def _outcome(run: RunView) -> str:
    if run.reported is None:
        return "The run has not stopped."
    return _facts(
        {
            "Trace Status": run.trace_status,
            "Stop Reason": run.stop_reason,
            "Completion Claim": run.completion_claim,
            "Reported Reason": None if run.reported.reason == run.stop_reason else run.reported.reason,
            "Reported Claim": None if run.reported.claim == run.completion_claim else run.reported.claim,
        }
    )


def _left_out(trace: Trace) -> str:
    if not trace.steps_left_out:
        return ""
    return f"Earlier steps left out until the run stops: {trace.steps_left_out}."


def _step(step: Step) -> str:
    return f"Step {step.number} ({step.kind}, {step.status}): {preview(step.name)}"
