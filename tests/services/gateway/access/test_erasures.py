"""Erasure over HTTP takes only what its preview showed, under the token of who asked."""

import pytest

from tests.support.erasure import files_holding
from tests.support.history import started
from tests.support.holds import placed, released

SCOPE = {"labels": ["customer=c-1"]}


@pytest.fixture
def operator(bearer):
    return bearer("operator")


def erase(operator, preview, **more):
    wanted = SCOPE | {"fingerprint": preview["fingerprint"], "reason": "Request 114", "by": "ada"}
    return operator.request("POST", "erasures", json=wanted | more)


def test_only_what_was_previewed_and_is_not_held_is_erased(operator, guarded, namespace):
    secret = f"secret{namespace}"
    operator.record(started("a", input=secret, labels={"customer": "c-1"}), started("other", input="Kept"))
    first = operator.request("POST", "erasures/preview", json=SCOPE).json()
    assert first["plan"]["entries"] == {"run/a": 1}

    operator.record(started("b", input=secret, labels={"customer": "c-1"}))
    second = operator.request("POST", "erasures/preview", json=SCOPE).json()
    assert erase(operator, first).json()["code"] == "target_changed"
    assert erase(operator, second, reason=" ").json()["code"] == "blank_value"
    operator.record(placed(run="b"))
    assert erase(operator, second).json()["code"] == "held"
    assert operator.read("runs/a")["contract"]["input"] == secret

    operator.record(released())
    done, again = erase(operator, second).json(), erase(operator, second).json()
    assert [(each["plan"]["recorded"], each["removed"]) for each in (done, again)] == [
        (True, True),
        (False, True),
    ]
    assert files_holding(guarded.home, secret) == []
    assert operator.read("runs/other")["contract"]["input"] == "Kept"
    entry = operator.get("chains/run/b", last=1).json()
    assert (entry["type"], entry["authid"], entry["data"]["by"]) == ("content.erased", operator.id, "ada")


def test_a_scope_that_is_not_exactly_one_thing_is_refused(operator):
    operator.record(started("a", input="Kept", labels={"customer": "c-1"}))
    scopes = [{}, {"labels": []}, {"labels": [""]}, {"run": ""}, {"chain": ""}, {"run": "a", "alon": True}]
    for scope in (*scopes, SCOPE | {"run": "a"}, SCOPE | {"alone": True}):
        response = operator.request("POST", "erasures/preview", json=scope)
        assert response.status_code in (400, 404, 422), (scope, response.text)
