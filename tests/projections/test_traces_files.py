"""Trace files on disk: which exist, how they link, and what becomes of them when things go wrong."""

import tracemalloc
from contextlib import ExitStack, closing
from functools import reduce

import pytest

from attestream_contracts.api.queries import GetTrace
from attestream_contracts.errors import Refused
from attestream_projections import places
from attestream_projections.tracefile import projection
from attestream_projections.tracefile.files import TraceFiles
from attestream_projections.tracefile.projection import TracesProjection
from tests.projections.folding import OfflineStore, as_one
from tests.support import tiinex
from tests.support.history import History, cancel_requested, event, spawned_by, started, step, stopped

RUNS = "traces/default/runs"


class Traces:
    def __init__(self, home):
        self.home, self.history = home, History()
        self.open()

    def open(self):
        self.store = OfflineStore(TracesProjection, self.home / "traces.db")

    def close(self):
        self.store.close()

    def fold(self, *events):
        self.history.add(*events)
        self.store.fold(self.history.commits[self.store.cursor.position :])

    def record(self, *events):
        self.fold(*events)
        self.store.settle()

    def files(self):
        found = (path for path in (self.home / "traces").rglob("*") if path.is_file())
        return {path.relative_to(self.home).as_posix(): path.read_bytes() for path in found}

    def state(self, path):
        return tiinex.accept_file(self.home / path)


@pytest.fixture
def traces_at():
    with ExitStack() as opened:
        yield lambda home: opened.enter_context(closing(Traces(home)))


@pytest.fixture
def traces(traces_at, tmp_path):
    return traces_at(tmp_path / "home")


def test_only_an_exported_run_gets_a_file_and_it_is_kept_current(traces):
    traces.record(started("quiet"), started("r", role="Analyst", export={}))
    path = f"{RUNS}/01-analyst.trace.md"
    assert traces.state(path)["snapshot"]["evidenceFile"]["status"] == "writing"
    traces.record(step("r"), stopped("r"))
    assert traces.state(path)["result"]["evidenceFile"]["status"] == "ready"
    assert traces.files() == {path: traces.store.answer("default", GetTrace(run="r")).markdown.encode()}


def test_nothing_after_the_stop_touches_the_file(traces):
    traces.record(started("r", export={}), step("r", step_id="s"), stopped("r"))
    before = traces.files()
    traces.record(step("r", "late"), step("r", step_id="s", status="failed"), cancel_requested("r"))
    assert traces.files() == before
    assert [traces.store.answer("default", GetTrace(run="r")).markdown.encode()] == list(before.values())


def test_a_child_in_another_folder_links_to_its_parent_and_holds_its_checksum(traces):
    traces.record(
        started("a", export={"folder": "one (old)/## Traceable State ```json"}),
        stopped("a"),
        started("b", parent={"run": "a"}, export={"folder": "two"}),
        stopped("b"),
    )
    result = traces.state("traces/default/two/01-traceable.trace.md")["result"]
    assert result["parentTracePath"] == "../one (old)/## Traceable State ```json/01-traceable.trace.md"
    assert result["continuedFromParent"]
    assert "parentTraceChecksumSha256" in result


def test_a_child_of_a_running_parent_never_gets_a_checksum(traces):
    traces.record(started("a", export={}), started("b", parent=spawned_by("a"), export={}))
    traces.record(stopped("a"), stopped("b"))
    result = traces.state(f"{RUNS}/01-01-traceable.trace.md")["result"]
    assert result["parentTracePath"] == "01-traceable.trace.md"
    assert "parentTraceChecksumSha256" not in result


@pytest.mark.parametrize("parent_first", [True, False])
def test_a_parent_with_no_file_at_the_childs_start_is_named_by_id_alone(traces, parent_first):
    child = started("b", parent=spawned_by("a"), export={})
    traces.record(
        *([started("a"), child] if parent_first else [child, started("a", export={})]), stopped("b")
    )
    block = traces.state(f"{RUNS}/01-traceable.trace.md")
    assert "parentTracePath" not in block["result"]
    assert block["attestream"]["run"]["parent"] == "a"


def test_a_parent_is_rendered_once_for_all_its_children(traces, monkeypatch):
    rendered, render = [], projection.render
    monkeypatch.setattr(
        projection, "render", lambda trace, steps: rendered.append(trace.run.id) or render(trace, steps)
    )
    children = (started(f"c{n}", parent={"run": "a"}, export={}) for n in range(20))
    traces.record(started("a", export={}), stopped("a"), *children)
    assert rendered == ["a", *(f"c{n}" for n in range(20))]


def test_files_do_not_depend_on_batching_or_on_the_home(traces, traces_at, tmp_path):
    events = [
        *(started("a", export={}), started("b", parent=spawned_by("a"), export={}), step("a")),
        *(stopped("a"), step("a", "late"), started("c", parent={"run": "a"}), stopped("c"), step("b")),
    ]
    for each in events:
        traces.record(each)
    commits = traces.history.commits
    merged = as_one(commits[2:5], 5)
    other = traces_at(tmp_path / "elsewhere")
    other.store.fold([*commits[:2], merged, *commits[5:]])
    other.store.settle()
    assert len(traces.files()) == 3
    assert other.files() == traces.files()


def test_a_write_that_a_crash_cut_short_is_done_at_the_next_start(traces):
    traces.fold(started("r", export={}))
    (traces.home / RUNS).mkdir(parents=True)
    (traces.home / RUNS / ".01-traceable.trace.md.tmp").write_text("# Contin")
    traces.close()
    traces.open()
    traces.store.settle()
    assert list(traces.files()) == [f"{RUNS}/01-traceable.trace.md"]


def test_a_reader_that_has_the_file_open_keeps_a_whole_one(traces):
    traces.record(started("r", export={}))
    with (traces.home / RUNS / "01-traceable.trace.md").open() as reader:
        traces.record(stopped("r"))
        assert "result" not in tiinex.accept(reader.read())


def test_a_file_that_cannot_be_written_stops_no_other_and_is_tried_again(traces, caplog):
    obstacle = traces.home / RUNS / "01-traceable.trace.md"
    obstacle.mkdir(parents=True)
    traces.record(started("a", export={}), started("b", export={}))
    traces.store.settle()
    assert list(traces.files()) == [f"{RUNS}/02-traceable.trace.md"]
    assert caplog.text.count("01-traceable.trace.md cannot be written") == 1
    obstacle.rmdir()
    traces.store.settle()
    assert tiinex.accept_file(obstacle)["attestream"]["run"]["id"] == "a"


def test_files_that_keep_failing_do_not_starve_one_that_can_be_written(traces):
    (traces.home / "traces/default").mkdir(parents=True)
    for folder in ("bad", "mended"):
        (traces.home / "traces/default" / folder).touch()
    stuck = (started(f"r{n}", export={"folder": "bad"}) for n in range(projection.MAX_FAILED_RETRIES))
    traces.record(*stuck, started("last", export={"folder": "mended"}))
    (traces.home / "traces/default/mended").unlink()
    traces.store.settle()
    traces.store.settle()
    assert "traces/default/mended/01-traceable.trace.md" in traces.files()


@pytest.mark.parametrize("folder", ["../../..", "/etc", "a/../../b", "..\\..\\c"])
def test_a_folder_label_or_role_cannot_leave_the_root(traces, folder):
    traces.record(started("r", role="../../x", export={"folder": folder, "label": "../1"}))
    (written,) = traces.home.parent.rglob("*.trace.md")
    assert written.is_relative_to(traces.home / "traces/default")


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("traces/default", "."),
        (RUNS, "."),
        (f"{RUNS}/01-traceable.trace.md", "victim"),
        (f"{RUNS}/.01-traceable.trace.md.tmp", "victim"),
    ],
)
def test_a_link_cannot_lead_a_write_outside(traces, tmp_path, link, target):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "victim").write_text("mine")
    (traces.home / link).parent.mkdir(parents=True)
    (traces.home / link).symlink_to(outside / target)
    traces.record(started("r", export={}))
    assert list(outside.iterdir()) == [outside / "victim"]
    assert (outside / "victim").read_text() == "mine"


def test_the_root_itself_may_be_a_link(traces, tmp_path):
    (tmp_path / "disk").mkdir()
    (traces.home / "traces").symlink_to(tmp_path / "disk")
    traces.record(started("r", export={}))
    assert (tmp_path / "disk/default/runs/01-traceable.trace.md").is_file()


def test_a_rebuild_removes_only_what_was_written_and_writes_it_again(traces):
    traces.record(started("a", export={}), stopped("a"), event("x.note", "run/a"))
    written = traces.files()
    theirs = {f"{RUNS}/02-traceable.trace.md": b"not written yet", f"{RUNS}/09-notes.trace.md": b"a note"}
    traces.fold(started("b", export={}))
    for path, content in theirs.items():
        (traces.home / path).write_bytes(content)
    traces.store.reset()
    assert traces.files() == theirs
    traces.record()
    assert written.items() <= traces.files().items()


def nested(value, levels):
    return reduce(lambda inner, _: [inner], range(levels), value)


def test_a_file_is_no_larger_for_the_depth_of_its_steps(traces):
    deep = nested([0] * 2000, 120)
    traces.record(started("r", export={}), *[step("r", a=deep, b=deep)] * 5, stopped("r"))
    (file,) = traces.files().values()
    assert len(file) < 2 * traces.history.size
    assert tiinex.accept(file.decode())["attestream"]["steps"][4]["b"] == deep


def test_a_long_run_is_written_without_being_held(traces, monkeypatch):
    monkeypatch.setattr(projection, "MAX_STEP_BYTES_IN_MEMORY", 100_000)
    monkeypatch.setattr(places, "MAX_CACHED_BYTES", 0)
    traces.fold(started("r", export={}), *[step("r", output="x" * 20_000)] * 1000, stopped("r"))
    tracemalloc.start()
    try:
        traces.store.settle()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (file,) = traces.files().values()
    assert len(file) > 20_000_000 > 5 * peak
    assert len(tiinex.accept(file.decode())["result"]["steps"]) == 1000


def test_a_trace_past_its_limit_is_refused_early_and_its_file_is_whole(traces, monkeypatch):
    monkeypatch.setattr(projection, "MAX_TRACE_BYTES", 100_000)
    traces.fold(started("r", export={}), *[step("r", output="x" * 5000)] * 500, stopped("r"))
    with pytest.raises(Refused, match="steps by the page") as refusal:
        traces.store.answer("default", GetTrace(run="r"))
    assert (refusal.value.code, len(traces.store.fetched) < 50) == ("too_large", True)
    traces.store.settle()
    assert len(traces.state(f"{RUNS}/01-traceable.trace.md")["attestream"]["steps"]) == 500


@pytest.mark.parametrize(
    "next_step",
    [
        pytest.param(lambda number: step("r", output="x" * 20_000), id="new steps"),
        pytest.param(lambda number: step("r", step_id="s", **{f"key{number}": "x" * 20_000}), id="updates"),
    ],
)
def test_an_open_file_costs_in_proportion_to_what_was_sent_and_catches_up(traces, monkeypatch, next_step):
    sizes, write = [], TraceFiles.write

    def counted(*args, **options):
        checksum, size = write(*args, **options)
        sizes.append(size)
        return checksum, size

    monkeypatch.setattr(TraceFiles, "write", counted)
    traces.record(started("r", export={}))
    for number in range(200):
        traces.record(next_step(number))
    assert sum(sizes) + traces.store.reader.bytes_given < 10 * traces.history.size

    current = traces.store.answer("default", GetTrace(run="r")).markdown.encode()
    assert list(traces.files().values()) != [current]
    traces.store.now += 60
    traces.store.settle()
    assert list(traces.files().values()) == [current]
    traces.record(stopped("r"))
    assert "result" in traces.state(f"{RUNS}/01-traceable.trace.md")
