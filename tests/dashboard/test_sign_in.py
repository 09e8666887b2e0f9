"""The dashboard on a gateway that asks for tokens."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.access import NewToken
from attestream_services.ops.up.access import as_services
from attestream_services.runtime.jetstream.tokens import TokenBucket
from tests.support.approvals import requested
from tests.support.browser import Gateway, Tab
from tests.support.history import started, step
from tests.support.holds import placed
from tests.support.proposals import proposed


@pytest.fixture(scope="module")
def guarded(stack):
    with Gateway(stack, "--auth") as gateway:
        yield gateway


@pytest.fixture
def tab(tab, guarded, api):
    api.record(started("r", input="A guarded run"), proposed(api.namespace, "p"))
    api.read("/runs")
    tab.url = guarded.url
    tab.expect_errors("401")
    return tab


@pytest.fixture
def with_tokens(stack):
    """Awaits what a function does with the bucket of tokens. Playwright has this thread's event loop."""

    async def use(action):
        async with Client(as_services(Settings(home=stack.home))) as client:
            return await action(TokenBucket(await client.link()))

    with ThreadPoolExecutor(1) as thread:
        yield lambda action: thread.submit(asyncio.run, use(action)).result()


@pytest.fixture
def issue(with_tokens, namespace):
    def issue(role, to=namespace, **terms):
        return with_tokens(lambda bucket: bucket.create(to, NewToken(role, **terms)))

    return issue


def sign_in(tab, text):
    tab.page.get_by_label("Access token").fill(text)
    tab.button("Sign in").click()


def test_a_reader_follows_a_link_watches_and_is_offered_no_action(tab, api, issue):
    tab.open("runs/r/timeline")
    for text, why in {
        f"ats_{'0' * 16}_{'0' * 64}": "does not know",
        "töken": "not a token",
        issue("producer").token: "producer’s",
    }.items():
        sign_in(tab, text)
        expect(tab.page.get_by_role("alert")).to_contain_text(why)
    reader, addresses = issue("reader"), []
    tab.page.on("request", lambda request: addresses.append(request.url))
    sign_in(tab, reader.token)
    expect(tab.connection).to_have_text("Live")
    api.record(step("r", "heard with a token"))
    expect(tab.main).to_contain_text("heard with a token")
    expect(tab.button("Cancel")).to_have_count(0)
    with tab.page.expect_download():
        tab.button("Evidence").click()

    api.record(requested(), placed(run="r"))
    for section, shown in {"Approvals": '"amount": 40', "Privacy": "In force"}.items():
        tab.link(section).click()
        expect(tab.main).to_contain_text(shown)
        expect(tab.main.get_by_role("button")).to_have_count(0)

    tab.link("Knowledge").click()
    tab.page.reload()
    expect(tab.main).to_contain_text("Awaits a decision")
    expect(tab.page.get_by_role("button", name=re.compile("Apply|Reject"))).to_have_count(0)
    assert reader.token not in str([addresses, tab.page.url, tab.page.context.storage_state()])

    tab.page.goto(f"{tab.url}/#/another/runs")
    expect(tab.main).to_contain_text("Your token does not reach the namespace “another”")
    tab.link(f"Go to {api.namespace}").click()
    tab.button("Sign out").click()
    tab.page.reload()
    expect(tab.page.get_by_label("Access token")).to_be_focused()


def test_an_operator_acts_under_its_token_until_that_is_revoked(tab, api, issue, with_tokens):
    operator = issue("operator")
    tab.page.goto(tab.url)
    tab.page.get_by_label("Stay signed in").check()
    sign_in(tab, operator.token)
    tab.link("A guarded run").click()
    tab.button("Cancel").click()
    tab.page.get_by_label("Reason").fill("No longer needed.")
    tab.button("Request cancellation").click()
    expect(tab.outcome).to_have_text("Cancelling")
    assert api.get("/chains/run/r", last=1).json()["authid"] == operator.id
    assert operator.token in str(tab.page.context.storage_state())

    with_tokens(lambda bucket: bucket.revoke(api.namespace, operator.id))
    expect(tab.page.get_by_role("alert")).to_contain_text("revoked")
    expect(tab.main).not_to_contain_text("A guarded run")
    assert operator.token not in str(tab.page.context.storage_state())


def test_nothing_of_the_first_person_is_left_for_the_second(tab, api, issue):
    api.record(started("other"))
    api.read("/runs")
    tab.open("runs/r")
    sign_in(tab, issue("operator").token)
    tab.button("Cancel").click()
    tab.page.get_by_label("Reason").fill("No longer needed.")
    tab.page.get_by_label("Your name").fill("Ana")
    tab.button("Request cancellation").click()
    expect(tab.outcome).to_have_text("Cancelling")
    tab.open("runs/other")
    tab.button("Cancel").click()
    expect(tab.page.get_by_label("Your name")).to_have_value("Ana")
    tab.button("Back").click()

    tab.button("Sign out").click()
    sign_in(tab, issue("operator").token)
    tab.button("Cancel").click()
    expect(tab.page.get_by_label("Your name")).to_have_value("")
    assert "Ana" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_tab_keeps_its_token_whatever_becomes_of_another_tabs(tab, api, issue, with_tokens):
    other = Tab(tab.page.context.new_page(), tab.url, tab.namespace)
    for each in (tab, other):
        each.open("runs/r")
        expect(each.button("Sign in")).to_be_visible()
    tab.page.get_by_label("Stay signed in").check()
    sign_in(tab, issue("operator").token)
    expect(tab.button("Cancel")).to_be_visible()
    sign_in(other, (reader := issue("reader")).token)
    expect(other.connection).to_have_text("Live")
    with_tokens(lambda bucket: bucket.revoke(api.namespace, reader.id))
    expect(other.page.get_by_role("alert")).to_contain_text("revoked")
    expect(tab.button("Cancel")).to_be_visible()

    other.page.get_by_label("Stay signed in").check()
    sign_in(other, issue("reader").token)
    tab.page.wait_for_function("() => sessionStorage.getItem('attestream.token')")
    other.button("Sign out").click()
    tab.page.reload()
    expect(tab.button("Cancel")).to_be_visible()


def test_a_token_with_a_rate_of_two_loads_the_overview(tab, issue):
    tab.expect_errors("429")
    tab.open("?range=1h")
    sign_in(tab, issue("reader", rate=2).token)
    expect(tab.card("Not finished")).to_contain_text("A guarded run")
    expect(tab.card("Outcomes")).to_contain_text("In progress 1")


def test_a_token_for_all_namespaces_lands_on_one_with_runs(tab, api, issue):
    listed = {"namespaces": ["an-empty-one", api.namespace]}  # the stack has other tests' too
    tab.page.route("**/namespaces", lambda route: route.fulfill(json=listed))
    tab.page.goto(tab.url)
    sign_in(tab, issue("admin", "*").token)
    expect(tab.card("Not finished")).to_contain_text("A guarded run")
