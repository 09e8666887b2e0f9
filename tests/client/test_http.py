"""What only HTTP can do to a client."""

import json
import logging
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from attestream import BoundExceeded, Ledger, Unreachable
from attestream.transport.gateway import MAX_PAUSE_S, pause_of
from attestream.transport.http import Reply
from attestream.transport.settings import Settings
from tests.client.front import Answer, Front, certified
from tests.client.reading import ended, entries, story
from tests.client.relay import Relay
from tests.support import history, wait_until

TOKEN = "ats_not-to-be-seen"
SOON = {"Retry-After": "0"}


@pytest.fixture
def front(stack):
    with closing(Front(stack)) as running:
        yield running


@pytest.fixture
def connect(connect):
    return lambda url, **options: connect(url=url, nats_url=None, **options)


def record(ledger):
    with ledger.run(id="r") as run:
        run.step("work")


def test_whatever_a_proxy_answers_loses_nothing_and_shows_no_token(connect, front, api, caplog):
    caplog.set_level(logging.DEBUG)
    no_route = json.dumps({"code": "not_found", "detail": "no route", "retryable": False}).encode()
    front.answers["events"] = [
        *(Answer(status, SOON, TOKEN.encode()) for status in (200, 400, 401, 403, 413, 429, 502, 503)),
        Answer(404, {}, no_route),
        Answer(200, {}, b'{"results": []}'),
        Answer(200, {"Content-Length": "100"}, b'{"results": ['),
    ]
    record(ledger := connect(front.url, token=TOKEN))
    assert ledger.flush(30)
    assert (front.answers["events"], story(api, "r")) == ([], ["work", "completed"])
    kept = b"".join(path.read_bytes() for path in Settings().home.rglob("*") if path.is_file())
    assert TOKEN not in caplog.text + repr(ledger._recorder.settings) + kept.decode("latin-1")


@pytest.mark.parametrize("status", [429, 503])
def test_nothing_is_sent_before_retry_after_has_passed(connect, front, status):
    front.answers["events"] = [Answer(status, {"Retry-After": "120"})]
    record(ledger := connect(front.url))
    wait_until(lambda: ledger.flush(0) or front.seen.count("settings") >= 4)  # once in each round
    assert (front.seen.count("events"), ledger.stats) == (1, (3, 3, 0, 0))


def test_a_read_waits_out_a_rate_limit(connect, front):
    front.answers["runs"] = [Answer(429, SOON)] * 2
    assert connect(front.url).runs() == []
    assert front.seen.count("runs") == 3


def test_retry_after_is_a_number_or_a_date_within_bounds():
    def pause(text):
        return pause_of(Reply(429, {"Retry-After": text}, b""))

    assert [pause(text) for text in ("7", "9" * 400, "", "-1", "nan", "soon")] == [7, MAX_PAUSE_S, 1, 1, 1, 1]
    assert 60 < pause(format_datetime(datetime.now(UTC) + timedelta(minutes=4), usegmt=True)) <= 240


def test_a_redirect_is_reported_and_not_followed(connect, front, stack):
    with closing(Front(stack)) as elsewhere:
        front.answers["runs"] = [Answer(307, {"Location": f"{elsewhere.url}/runs"})]
        with pytest.raises(Unreachable, match=f"a redirect to '{elsewhere.url}"):
            connect(front.url, token=TOKEN).runs()
        assert elsewhere.seen == []


def test_a_wrong_path_is_not_taken_for_a_missing_run(connect, stack):
    with pytest.raises(Unreachable, match=r"status 404.*check ATTESTREAM_URL"):
        connect(f"{stack.http_url}/api/v1").get_run("r")


def test_behind_a_proxy_that_buffers_streams_events_flow_and_a_cancel_arrives(connect, front, api):
    front.buffers = True
    with (ledger := connect(front.url)).run() as run:
        assert ledger.flush(30)
        api.record(history.cancel_requested(run.id))
        wait_until(lambda: run.cancelled)


def test_a_change_of_settings_reaches_a_running_ledger(connect, stack, api):
    ledger = connect(stack.http_url)
    assert ledger.flush()
    api.record(history.configured(blocked_models=["old"]))
    wait_until(lambda: ledger._recorder.namespace_settings.blocked_models)
    with pytest.raises(BoundExceeded, match="in this namespace"):
        ledger.run(model="old")


def test_a_hung_gateway_holds_up_no_exit_and_its_spool_goes_nowhere_else(script, connect, stack, api):
    with closing(Relay(stack.http_url)) as relay:
        relay.withhold_answers()
        ended(script("with Ledger().run(id='r') as run: run.step('work')", "", ATTESTREAM_URL=relay.url))
        assert connect(stack.http_url).flush()
        with Ledger(nats_url=stack.nats_url, namespace=api.namespace, handle_sigterm=False) as on_nats:
            assert on_nats.flush()
        assert entries(api, "r") == []
        relay.restore()
        assert connect(f"{relay.url.upper()}/").flush()
    assert story(api, "r") == ["work", "completed"]


def test_https_needs_a_trusted_certificate_and_carries_large_and_private_values(
    connect, stack, api, tmp_path, monkeypatch
):
    tls, ca_file = certified(tmp_path)
    with closing(Relay(stack.http_url, tls)) as relay:
        with pytest.raises(Unreachable, match=r"self.signed.*ATTESTREAM_CA_FILE"):
            connect(relay.url).runs()
        with pytest.raises(Unreachable, match="not valid for 'localhost'"):
            connect(relay.url.replace("127.0.0.1", "localhost"), ca_file=ca_file).runs()
        with (ledger := connect(relay.url, ca_file=ca_file)).run(id="r") as run:
            run.step("work", input="Ann Example", output="x" * 3_000_000, private=["input"])
        assert ledger.flush()
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))  # which OpenSSL takes for the system's
        [step] = (reader := connect(relay.url)).steps("r")
        assert step["input"] == "Ann Example"
        assert reader.attachment(step["attachments"]["output"]["digest"]) == "x" * 3_000_000
    assert "Ann Example" not in api.get("/log", content=True).text


def test_a_relative_ca_file_still_counts_after_a_change_of_folder(connect, stack, tmp_path, monkeypatch):
    tls, ca_file = certified(tmp_path)
    with closing(Relay(stack.http_url, tls)) as relay:
        monkeypatch.chdir(ca_file.parent)
        ledger = connect(relay.url, ca_file=ca_file.name)
        ledger.close()  # the next thread reads the file again, as a forked child does
        monkeypatch.chdir(ca_file.parent.parent)
        assert ledger.runs() == []


def test_an_argument_outranks_the_variable_of_the_other_transport(stack, front, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_URL", front.url)
    with Ledger(nats_url=stack.nats_url, handle_sigterm=False) as ledger:
        ledger.runs()
    assert front.seen == []


@pytest.mark.parametrize(
    "given",
    [
        {"token": "two hunter2"},
        {"token": "hunter2\r\nX: y"},
        {"url": "https://ana:hunter2@localhost"},
        {"url": "http://localhost?token=hunter2"},
        {"url": "nats://localhost:4222"},
        {"url": "localhost:8420"},
        {"url": "http://localhost:99999"},
        {"ca_file": "/absent.pem"},
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once_and_not_repeated(given):
    with pytest.raises(ValueError, match=next(iter(given))) as refusal:
        Ledger(**given)
    assert "hunter2" not in str(refusal.value)


def test_only_a_client_of_a_gateway_loads_http(script):
    assert ended(script("print('h11' in sys.modules)"))[0] == "False\n"
