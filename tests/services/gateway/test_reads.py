from urllib.parse import quote

import pytest

from attestream_contracts.log.subjects import escape
from tests.support.api import Api, verified
from tests.support.history import axis_changed, spawned_by, started, step, stopped


def at(hour):
    return {"time": f"2026-05-22T{hour}:00:00Z"}


def ids(page):
    return "".join(run["id"] for run in page["runs"])


def pages(api, path, **params):
    page = api.read(path, **params)
    yield page
    while page["next"]:
        yield (page := api.read(path, cursor=page["next"], **params))


@pytest.fixture(scope="module")
def three_runs(stack):
    api = Api(stack, "three-runs")
    api.record(
        started("a", role="log reader", model="m1", labels={"team": "x"}, export={}) | at(10) | {"id": "1"},
        stopped("a", "error"),
        started("b", model="m2", labels={"team": "y"}, parent=spawned_by("a")) | at(11) | {"id": "1"},
        started("c", model="m2", profile="p", labels={"team": "x", "hot": "1"}) | at(12) | {"id": "1"},
    )
    return api


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state=running", "cb"),
        ("state=", "cba"),
        ("stop_reason=error", "a"),
        ("role=log+reader", "a"),
        ("model=m2", "cb"),
        ("model=m2&label=team=x", "c"),
        ("label=team=x&label=hot", "c"),
        ("label=01", "a"),
        ("profile=p", "c"),
        ("parent=a", "b"),
        ("since=2026-05-22T11:00:00Z", "cb"),
        ("until=2026-05-22T11:00:00Z", "a"),
        ("since=2026-05-22T13:00:00%2B02:00", "cb"),
        ("since=2026-05-22T13:00:00+02:00", "cb"),
        ("until=2026-05-22+11:30", "ba"),
    ],
)
def test_runs_are_filtered(three_runs, query, expected):
    page = three_runs.get(f"/runs?after=latest&{query}").json()
    assert (ids(page), page["total"]) == (expected, len(expected))


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/runs?stat=running", 400, "unknown parameter 'stat'"),
        ("/runs?state=done", 400, "`state`"),
        ("/runs?limit=0", 400, "`limit`"),
        ("/runs?" + "label=a&" * 101, 400, "`label`"),
        ("/runs?q=" + "a" * 201, 400, "`q`"),
        ("/consistency/0", 400, "`old_size`"),
        ("/log?subject=run/r", 400, "unknown parameter 'subject'"),
        ("/runs?since=1d&since=2d", 400, "given twice"),
        ("/runs?cursor=nonsense", 400, "not a cursor"),
        ("/runs?after=soon", 400, "not a position"),
        ("/log?after=soon", 400, "not a position"),
        ("/runs?since=yesterday", 422, "not a time"),
        ("/profiles/p/axes/risk", 422, "unknown axis"),
        ("/runs/nobody", 404, "has no run"),
        ("/runs/nobody/trace", 404, "has no run"),
        ("/runs/nobody/lineage", 404, "has no run"),
        ("/chains/run/nobody", 404, "has no chain"),
        ("/attachments/abc", 404, "has no attachment"),
        ("/profiles//axes", 404, "no route"),
        ("/nothing", 404, "no route"),
        ("/events", 405, "no route takes GET"),
        ("UPPER/runs", 400, "not a namespace"),
    ],
)
def test_a_wrong_read_gets_a_problem_document(api, path, status, says):
    response = api.get(path)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert says in response.json()["detail"]


def test_a_run_that_starts_between_two_pages_neither_repeats_nor_hides_another(api):
    api.record(*(started(run) | at(hour) for hour, run in enumerate("abcde", 10)))
    listed = pages(api, "/runs", limit=2)
    first = next(listed)
    api.record(started("f") | at(20))
    assert [ids(page) for page in (first, *listed)] == ["ed", "cb", "a"]


def test_steps_are_paged_and_a_receipts_position_shows_them_all(api):
    *_, last = api.record(started("r"), *(step("r", name) for name in "abcde"))
    listed = pages(api, "/runs/r/steps", limit=2, after=last["position"])
    assert ["".join(each["name"] for each in page["steps"]) for page in listed] == ["ab", "cd", "e"]


def test_a_backfilled_change_takes_its_place_in_the_trajectory(api):
    api.record(*(axis_changed("p", new_value=str(hour)) | at(hour) for hour in (12, 10, 11)))
    listed = pages(api, "/profiles/p/axes/risk_tolerance", limit=2)
    assert [[each["new_value"] for each in page["changes"]] for page in listed] == [["10", "11"], ["12"]]
    assert [axis["value"] for axis in api.read("/profiles/p/axes")["axes"]] == ["12"]
    assert [profile["id"] for profile in api.read("/profiles")["profiles"]] == ["p"]


def test_a_child_that_arrives_before_its_parent_hangs_from_a_placeholder(api):
    def tree():
        return [(node["id"], node["placeholder"]) for node in api.read("/runs/child/lineage")["nodes"]]

    api.record(started("child", parent=spawned_by("parent")))
    assert tree() == [("parent", True), ("child", False)]
    api.record(started("parent"))
    assert tree() == [("parent", False), ("child", False)]


def test_only_an_exported_run_has_a_file_and_it_is_kept_current(api, stack):
    api.record(started("shown", export={"folder": "../../up"}), started("unshown"))
    file = stack.home / api.read("/runs/shown")["trace_file"]
    for change in (step("shown", "first-step"), stopped("shown", summary="the-summary")):
        before = api.get("/runs/shown/trace", after="latest").content
        api.record(change)
        assert before != api.get("/runs/shown/trace", after="latest").content == file.read_bytes()
    assert list((stack.home / "traces" / api.namespace).rglob("*.md")) == [file]
    assert api.get("/runs/unshown/trace").headers["content-type"].startswith("text/markdown")


@pytest.mark.parametrize("name", ["a/steps", "a.b *>", "..", "50%?#&+", "~41", "흐름🙂", "é" * 128])
def test_an_id_may_hold_any_printable_character(api, name):
    api.record(started("a"), started(name), step(name), axis_changed(name))
    percent = quote(name, safe="").replace(".", "%2E").replace("~", "~7E")
    for token in (escape(name), percent):
        assert api.read(f"/runs/{token}")["id"] == name
        assert api.read(f"/runs/{token}/steps")["total"] == 1
        assert api.read(f"/profiles/{token}/axes")["axes"]
        assert len(verified(api.get(f"/chains/run/{token}").content.splitlines())) == 2


def test_the_log_is_streamed_whole_over_many_pages_and_can_be_cut(api):
    first = api.record(started("r"), started("other"))
    receipts = api.record(*[step("r", output="x" * 60_000)] * 150)
    log = api.get("/log").content.splitlines()
    assert verified(log).keys() == {each["hash"] for each in first + receipts}
    assert api.get("/chains/run/r").content.splitlines() == [line for line in log if b'"run/r"' in line]
    middle = max((each["position"] for each in first), key=int)
    assert api.get("/log", until=middle).content.splitlines() == log[:2]
    assert api.get("/log", cursor=middle).content.splitlines() == log[2:]
    for last in (1, 11, 151, 999):
        assert api.get("/log", last=last).content.splitlines() == log[-last:]


@pytest.mark.parametrize("path", ["/", "/dashboard/js/main.js"])
def test_a_dashboard_file_that_the_browser_has_is_not_sent_again(stack, path):
    first = stack.http.get(path)
    tag = first.headers["etag"]
    for known in (tag, f'"another", W/{tag}'):
        again = stack.http.get(path, headers={"If-None-Match": known})
        assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", tag)
        assert again.headers["content-security-policy"] == first.headers["content-security-policy"]
    other = stack.http.get("/dashboard/js/words.js", headers={"If-None-Match": tag})
    assert other.status_code == 200
