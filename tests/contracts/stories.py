"""Hypothesis strategies for histories in which a few runs and profiles cross each other's paths."""

from contextlib import suppress

from hypothesis import strategies as st

from attestream_contracts.errors import Refused
from tests.support.history import History, axis_changed, event

RUNS = ("a", "b", "c/ü", "..")
PROFILES = ("default", "팀")

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def _some(**choices):
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(of) for name, of in choices.items()})


def _on_a_run(type, data, **required):
    return st.builds(
        lambda run, data, envelope: event(type, f"run/{run}", required | data, **envelope),
        st.sampled_from(RUNS),
        data,
        _some(time=["2026-01-01T00:00:00+02:00", "2026-05-22 10:00"], private=[["input"], ["summary"]]),
    )


_starts = _on_a_run(
    "run.started",
    _some(
        input=["Why?", {"n": 1}],
        role=["analyst", "../x"],
        export=[{}, {"folder": "f", "label": "01"}],
        parent=[{"run": run, "relation": how} for run in RUNS for how in ("spawned", "continues")],
        budget=[{"max_steps": 1, "max_depth": 1}],
        expects=[{"tools": ["grep"]}],
        labels=[{"team": "x"}],
        profile=PROFILES,
        imported=[{"from": "a file"}],
    ),
)
_steps = _on_a_run(
    "run.step",
    _some(
        name=["grep"],
        step_id=["1", "2"],
        kind=["tool", "model"],
        status=["planned", "attempted", "failed", "completed"],
        model=["small"],
        usage=[{"input_tokens": 3, "cost_usd": 0.1}, {"cost_usd": 0.7}],
    ),
    name="work",
)
_stops = _on_a_run(
    "run.stopped",
    _some(reason=["error", "who knows"], claim=[True, "partial"], summary=["Fine.", {"found": ["x"]}]),
    reason="completed",
)
_others = st.one_of(
    _on_a_run("run.cancel_requested", _some(by=["ana"])),
    _on_a_run("run.lost", _some(last_seq=[2, 3]), last_seq=1),
    _on_a_run("run.gap", st.just({}), count=2),
    _on_a_run("run.alive", st.just({})),
    _on_a_run("x.note", _some(text=["hello"])),
)
_changes = st.builds(
    lambda profile, axis, envelope: axis_changed(profile, axis) | envelope,
    st.sampled_from(PROFILES),
    st.sampled_from(["risk_tolerance", "testing_rigor"]),
    _some(time=["2025-01-01T00:00:00Z", "2025-01-01T01:00:00+01:00"]),
)


def _accepted(starts, rest):
    history = History()
    for sent in (*starts, *rest):
        with suppress(Refused):
            history.add(sent)
    return history


histories = st.builds(
    _accepted,
    st.lists(_starts, min_size=2, max_size=3),
    st.lists(st.one_of(_starts, _steps, _steps, _stops, _others, _changes), min_size=5, max_size=14),
)
