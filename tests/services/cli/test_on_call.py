"""The questions of docs/on-call.md, asked of runs from the SDK, from plain events and from spans."""

import csv
import re
import shlex
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest

from attestream import Ledger
from tests.support import spans
from tests.support.api import Api
from tests.support.docs import code_block, page
from tests.support.history import configured, spawned_by, started, step, stopped

QUESTIONS = re.findall(r"^\| (.+\?) \| `(.+)` \| `(.+)` \|$", page("docs/on-call.md"), re.MULTILINE)
TRACED = spans.run_id(1)


class RateLimitError(Exception):
    pass


def ago(**length):
    return (datetime.now(UTC) - timedelta(**length)).isoformat()


def called(run, tool, ms, status="completed", **more):
    return step(run, tool, kind="tool", status=status, elapsed_ms=ms, **more)


def spent(run, model, dollars):
    return step(run, "ask", kind="model", model=model, usage={"input_tokens": 10, "cost_usd": dollars})


@pytest.fixture(scope="module")
def week(stack):
    api = Api(stack, "on-call-week")
    with Ledger(url=stack.http_url, namespace=api.namespace) as ledger:
        run = ledger.run("Refund", id="limited", private=["input"])
        with suppress(RateLimitError), run, run.work("think"):
            raise RateLimitError("slow down, Ada")
    just_now = int(time.time()) - 1_779_444_000 - 60
    traced = (
        spans.agent(
            1,
            attributes={"attestream.label.customer": "globex"},
            start=just_now,
            **spans.raised("RateLimitError", "busy"),
        ),
        spans.tool(2, 1, {"gen_ai.tool.name": "search"}, start=just_now, lasts=4, **spans.raised("OSError")),
    )
    api.record(
        *spans.events(*traced),
        started("old") | {"time": ago(days=9)},
        called("old", "fax", 5, "failed") | {"time": ago(days=9)},
        stopped("old", "error", error_type="KeyError") | {"time": ago(days=9)},
        started("slow", labels={"customer": "globex"}) | {"time": ago(days=2)},
        spent("slow", "large", 4),
        stopped("slow", "timed_out"),
        started("boast", model="large", labels={"customer": "acme", "user": "ada"}),
        spent("boast", "large", 1),
        called("boast", "search", 100),
        called("boast", "search", 200, "failed", error={"type": "OSError", "message": '=1,\n"no"'}),
        stopped("boast", claim="complete"),
        started("helper", model="large", parent=spawned_by("boast"), labels={"user": "bob"}),
        spent("helper", "small", 0.5),
        called("helper", "mail", 7),
        step("helper", "check", status="failed"),
        stopped("helper", claim="complete"),
    )
    return api


@pytest.fixture
def namespace(week):
    return week.namespace


def ids(answer):
    return {run["id"] for run in answer["runs"]}


def rows(*names):
    return lambda answer: [tuple(each[name] for name in names) for each in answer["tallies"]]


def costs(name):
    return lambda answer: {
        each.get("labels", each)[name]: each["usage"]["cost_usd"] for each in answer["tallies"]
    }


ANSWERS = {
    "What failed in the last day, by cause?": (
        rows("error", "runs"),
        [("RateLimitError", 2), ("timed_out", 1)],
        r"ERROR.*\nRateLimitError +2 ",
    ),
    "Which runs were those?": (ids, {"limited", "slow", TRACED}, "RateLimitError: busy"),
    "Which had this error?": (ids, {"limited", TRACED}, r"limited .* RateLimitError\n"),
    "Which tool fails most, and which is slowest?": (
        rows("tool", "calls", "failed", "p50_ms", "p95_ms"),
        [("mail", 1, 0, 7, 7), ("search", 3, 2, 200, 4000)],
        r"TOOL.*\nsearch +3 +2 \(66.7%\) +0 +200 ms +4,000 ms",
    ),
    "Which runs called it?": (ids, {"boast", TRACED}, "boast"),
    "In which did it fail?": (ids, {"boast", TRACED}, "boast"),
    "What did each customer cost?": (costs("customer"), {"acme": 1.5, "globex": 4, None: 0}, r"\nglobex +2 "),
    "And each user of one customer?": (costs("user"), {"ada": 1, "bob": 0.5}, r"USER.*\nada "),
    "And each model?": (costs("model"), {"large": 5, "small": 0.5, None: 0}, r"\nsmall +0 "),
    "Which runs claimed success against their record?": (ids, {"boast"}, r"tool search \(step 3\) failed"),
    "Which claims did the ledger lower?": (ids, {"helper"}, r"note check \(step 3\) failed"),
}


def test_the_page_asks_every_question():
    assert [question for question, *_ in QUESTIONS] == list(ANSWERS)


@pytest.mark.parametrize(("question", "command", "route"), QUESTIONS)
def test_a_question_is_one_command_and_one_route(week, cli, question, command, route):
    read, expected, printed = ANSWERS[question]
    answer, parts = cli(*shlex.split(command), "--json").json(), urlsplit(route)
    assert read(answer) == expected
    assert week.read(parts.path, **dict(parse_qsl(parts.query))) == answer
    assert re.search(printed, shown := cli(*shlex.split(command)).out), shown


def test_a_cause_is_known_where_every_field_is_private(stack):
    api = Api(stack, "on-call-private")
    api.record(configured(private_fields=["*"]))
    api.record(started("wordy"), stopped("wordy", "error", error_type="no mail for Ada"))
    with Ledger(url=stack.http_url, namespace=api.namespace) as ledger:
        for private in (None, True):
            with suppress(RateLimitError), ledger.run("Refund", private=private):
                raise RateLimitError("slow down, Ada")
    assert rows("error", "runs")(api.read("/stats", by="error")) == [("RateLimitError", 2), ("error", 1)]
    assert "Ada" not in str(api.read("/runs"))


def test_the_steps_are_a_table(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli(*shlex.split(code_block("docs/on-call.md", "sh"))[1:]).code == 0
    with (tmp_path / "steps.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    failed = {
        row["run"]: (row["error_type"], row["error"], row["elapsed_ms"]) for row in table if row["error_type"]
    }
    assert len(table) == 9
    assert failed.pop("limited")[:2] == ("RateLimitError", "")
    assert failed["boast"] == ("OSError", '\'=1,\n"no"', "200.0")
    assert failed[TRACED][::2] == ("OSError", "4000.0")


def test_a_filter_takes_several_values_and_a_time_may_be_a_date(week, cli):
    assert ids(week.read("/runs", tool=["fax", "mail"])) == {"old", "helper"}
    assert ids(cli("runs", "--error", "KeyError", "--error", "timed_out", "--json").json()) == {"old", "slow"}
    assert ids(cli("runs", "--until", ago(days=3)[:10], "--json").json()) == {"old"}
    assert ids(week.read("/runs", since="2w", until="1w")) == {"old"}


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("runs --flag lowered", "claim_lowered"),
        ("runs --since yesterday", "24h"),
        ("stats --by customer", "label:KEY"),
    ],
)
def test_a_wrong_word_is_answered_with_the_right_ones(cli, command, says):
    refused = cli(*command.split())
    assert (refused.code > 0, says in refused.err) == (True, True), refused
