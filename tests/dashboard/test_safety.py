"""What producers send stays text, and other sites get nothing through a visitor's browser."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import Error, expect

from attestream_contracts.log.subjects import escape
from tests.support import chats, history
from tests.support.approvals import guarded, requested
from tests.support.history import event, spawned_by
from tests.support.holds import placed
from tests.support.proposals import proposed

SCRIPT_URL = "javascript:pwned()"
# What a view library takes for one of its elements, if it is careless.
FORGED_ELEMENT = {"type": "img", "props": {"src": "x", "dangerouslySetInnerHTML": {"__html": "<b>"}}}


class Markup(set):
    """`markup.role` is hostile text that names its field. The set holds all that were handed out."""

    def __getattr__(self, field):
        text = f"""'"><img src=x onerror=pwned()>{field}<script>pwned()</script>"""
        self.add(text)
        return text


def hostile_runs(m):
    contract = {"input": m.input, "task": m.task, "context": m.context, "role": m.role, "model": m.model}
    contract |= {"profile": m.profile, "labels": {m.key: m.label}, "forged": FORGED_ELEMENT}
    step = {"input": m.step_input, "output": m.output, "model": m.step_model, m.step_key: m.step_value}
    stop = {"claim": m.claim, "summary": m.summary, "result": m.result}
    stop |= {"missing": [{"label": m.missing, "reason": m.why_missing}]}
    return [
        history.started(m.id, **contract) | {"source": m.source},
        history.step(m.id, m.name, **step, forged=FORGED_ELEMENT, constructor=1, __proto__={"a": 1}),
        event(f"x.{m.type}", f"run/{m.id}", {"name": FORGED_ELEMENT}),
        history.started(m.child, role=m.child_role, parent=spawned_by(m.id)),
        history.cancel_requested(m.id, by=m.by, via=m.via, reason=m.cancel_reason),
        history.stopped(m.id, m.stop_reason, **stop),
    ]


def hostile_profile(m):
    cited = {"recorder": m.recorder, "evidence_refs": [m.reference, SCRIPT_URL]}
    return [
        history.axis_changed(m.profile, new_value=m.value, old_value=m.old, reason=m.reason, **cited),
        history.policy_changed(m.section, m.content, m.profile, reason=m.policy_reason),
    ]


def hostile_tracking(m):
    def on_chain(type, **data):
        return event(f"tracking.{type}", f"tracking/{m.tracking}", data)

    def answer(obs_id):
        return [
            on_chain("observed", obs_id=obs_id, sender=m.sender, text=m.text, about=[m.item], reply_to=m.to),
            on_chain("resolved", item_id=m.item, evidence={"obs_id": obs_id}),
        ]

    reopened = on_chain("reopened", item_id=m.item, reason=m.why_reopened)
    return [on_chain("opened", item_id=m.item, text=m.note), *answer(m.first), reopened, *answer(m.second)]


def hostile_knowledge(m, namespace):
    sighting = {"source": m.seen_in, "quote": m.quote, "url": SCRIPT_URL}
    item = {"id": m.finding, "claim": m.found, "authoredBy": {"kind": "agent", "id": m.author}}
    decision = {"proposal_id": m.proposal, "decision": "apply", "by": m.judge, "reason": m.grounds}
    return [
        proposed(namespace, m.proposal, m.question, m.knowledge, sighting, **item),
        event("knowledge.decided", f"knowledge/{m.knowledge}", decision),
    ]


def hostile_span(m):
    ids = {"trace_id": "a" * 32, "span_id": "b" * 16}
    times = {"start_time": "2026-05-22T10:00:00Z", "end_time": "2026-05-22T10:00:01Z"}
    span = {"name": m.span, "kind": "tool", "service": m.service, "error_type": m.error, "input": m.asked}
    return event("otel.span", f"otel/{'a' * 32}", ids | times | span)


def hostile_chat(m):
    call = {"id": "1", "function": {"name": m.tool, "arguments": {m.argument: FORGED_ELEMENT}}}
    reply = {"role": "assistant", "content": m.reply, "reasoning": m.reasoning, "tool_calls": [call]}
    note = {"note": m.remark, "name": m.aspect, "labels": {m.added: m.added_value}, "by": m.reviewer}
    return [
        guarded("chat", input=m.prompt, labels={"conversation": m.conversation}),
        chats.replied("chat", reply),
        chats.used("chat", m.tool, status="failed", error=m.tool_error),
        requested("chat", input=FORGED_ELEMENT),
        event("run.annotated", "run/chat", note),
        placed(m.hold, labels=[m.held], reason=m.why_held, by=m.counsel),
    ]


def test_markup_stays_text_on_every_page_and_no_page_outgrows_a_phone(tab, api):
    m = Markup()
    api.record(*hostile_profile(m), *hostile_runs(m), *hostile_tracking(m), hostile_span(m))
    api.record(*hostile_knowledge(m, api.namespace), *hostile_chat(m))
    for path in ("/runs", "/profiles", "/tracking", "/knowledge"):
        api.read(path)
    run = f"runs/{escape(m.id)}"
    # Each page, and something that it shows once all of it has come.
    pages = {
        "": m.child,
        "runs": m.role,
        f"{run}?step=1": m.output,
        f"{run}/lineage": "2 runs",
        f"{run}/contract": m.context,
        f"{run}/profile": m.content,
        f"{run}/trace": "Continuity Context",
        f"{run}/entries": m.type,
        f"{run}/verify": "asserted by the operator alone",
        f"runs/otel-{'a' * 32}?step=1": m.asked,
        "runs/chat": m.tool_error,
        f"conversations/{escape(m.conversation)}": m.reply,
        f"{run}/compare?with=chat": "They differ",
        "approvals": m.prompt,
        "insights": m.tool,
        "privacy": m.why_held,
        "axes": m.reason,
        f"axes/{escape(m.profile)}?policy=workflow_policy": m.policy_reason,
        "tracking": m.note,
        "knowledge": m.question,
    }
    addresses, shown = [], ""
    tab.page.on("request", lambda request: addresses.append(request.url))
    tab.page.add_init_script("window.pwned = () => console.error('a producer ran a script')")
    tab.page.set_viewport_size({"width": 360, "height": 800})
    for path, awaited in pages.items():
        tab.open(path)
        expect(tab.main).to_contain_text(awaited)
        for summary in tab.main.locator("summary").all():
            summary.dispatch_event("click")
        expect(tab.page.locator(".loading")).to_have_count(0)
        shown += tab.main.text_content()
        assert tab.page.locator("main :is(img, script, [href^=javascript]), [onerror]").count() == 0, path
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert sorted(text for text in m if text not in shown) == []
    assert [url for url in addresses if not url.startswith(f"{tab.url}/") or url.endswith("/x")] == []


def test_the_policy_lets_no_string_become_markup_or_script(tab, stack):
    policy = stack.http.get("/").headers["Content-Security-Policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert not re.search(r"unsafe|\*|data:|https?:", policy)
    tab.open("runs")
    tab.expect_errors("Trusted")
    for attempt in ("document.body.innerHTML = '<b>'", "document.createElement('script').text = '1'"):
        with pytest.raises(Error, match="Trusted"):
            tab.page.evaluate(attempt)


@pytest.fixture(scope="module")
def other_site():
    """The port of a server that has one empty page."""

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_port
        server.shutdown()


POST = """(url) => fetch(url, {
    method: "POST", mode: "no-cors", body: '{"type": "run.started", "subject": "run/planted"}',
}).then(() => "sent")"""
READ = "(url) => fetch(url).then((answer) => answer.text(), () => 'blocked')"
SUBMIT = """(action) => {
    const form = document.createElement("form");
    Object.assign(form, {action, method: "POST", enctype: "text/plain"});
    const name = '{"type": "run.started", "subject": "run/planted", "source": "';
    form.append(Object.assign(document.createElement("input"), {name, value: '"}'}));
    document.body.appendChild(form).submit();
}"""


@pytest.mark.parametrize("host", ["other-site.test", "127.0.0.1"])
def test_a_page_of_another_origin_can_neither_write_nor_read_but_may_link(tab, api, other_site, host):
    api.record(history.started("secret"))
    api.read("/runs")
    page, routes = tab.page, f"{tab.url}/api/v1/{api.namespace}"
    tab.expect_errors("403", "404", "CORS", "net::ERR_")  # the 404 is for the icon of a refusal
    page.goto(f"http://{host}:{other_site}/")
    assert page.evaluate(POST, f"{routes}/events") == "sent"
    assert [page.evaluate(READ, f"{routes}/{path}") for path in ("runs", "live")] == ["blocked"] * 2
    with page.expect_navigation() as submitted:
        page.evaluate(SUBMIT, f"{routes}/events")
    assert submitted.value.status == 403
    assert [run["id"] for run in api.read("/runs")["runs"]] == ["secret"]

    page.goto(f"http://{host}:{other_site}/")
    page.evaluate("url => { location = url }", f"{tab.url}/#/{api.namespace}/runs")
    expect(tab.link("secret")).to_be_visible()
    assert page.evaluate(POST, f"{routes}/events") == "sent"  # from here, the same request does write
    assert api.read("/runs")["total"] == 2


def test_a_site_whose_name_leads_to_loopback_gets_nothing(tab, api):
    api.record(history.started("secret"))
    tab.expect_errors("403")
    assert tab.page.goto(tab.url.replace("127.0.0.1", "rebound.test")).status == 403
    assert "does not answer to 'rebound.test'" in tab.page.evaluate(READ, f"/api/v1/{api.namespace}/log")
    assert tab.page.evaluate(POST, f"/api/v1/{api.namespace}/events") == "sent"
    assert api.read("/runs")["total"] == 1
