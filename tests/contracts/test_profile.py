"""The axes and the reason rule."""

import json

import pytest

from attestream_contracts.errors import Refused
from attestream_contracts.profile import AXES
from tests.support.history import History, axis_changed


def verdict(reason):
    try:
        History(axis_changed(reason=reason))
    except Refused as refusal:
        return {"lazy_reason": "lazy", "reason_too_short": "too_short"}[refusal.code]
    return "ok"


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("\tWIP\n", "lazy"),
        ("In Progress", "lazy"),
        ("나중에", "lazy"),
        ("wip!", "too_short"),
        (" " * 20, "too_short"),
        (f"  {'é' * 14}  ", "too_short"),
        ("🙂" * 14, "too_short"),
        ("🙂" * 15, "ok"),
        ("todo lists kept growing", "ok"),
    ],
)
def test_the_reason_rule(reason, expected):
    assert verdict(reason) == expected


def test_the_reason_rule_agrees_with_episteme(samples):
    cases = json.loads((samples / "episteme/expected.json").read_bytes())["reason_cases"]
    assert len(cases) >= 14
    assert [case | {"verdict": verdict(case["reason"])} for case in cases] == cases


def test_the_axes_are_epistemes(samples):
    lines = (samples / "episteme/profile_history.jsonl").read_bytes().splitlines()
    assert {json.loads(line)["payload"]["axis_name"] for line in lines} == set(AXES)


def test_each_axis_takes_any_value_even_the_same_again():
    history = History(*(axis_changed(axis=axis, old_value="any", new_value="any") for axis in AXES))
    assert history.chain("profile/default").head.seq == 16


@pytest.mark.parametrize(
    ("change", "code", "advice"),
    [
        ({"axis": "Risk_Tolerance", "new_value": ""}, "unknown_axis", "did you mean 'risk_tolerance'"),
        ({"axis": " risk_tolerance"}, "unknown_axis", "did you mean 'risk_tolerance'"),
        ({"axis": "zzz"}, "unknown_axis", "use one of abstraction_entry"),
        ({"old_value": " ", "new_value": ""}, "blank_value", "old_value"),
        ({"new_value": "\n"}, "blank_value", "new_value"),
        ({}, "lazy_reason", "at least 15 characters"),
    ],
)
def test_the_first_fault_of_a_change_is_named(change, code, advice):
    refusal = History().refusal(axis_changed(reason="tbd", **change))
    assert refusal.code == code
    assert advice in refusal.message
