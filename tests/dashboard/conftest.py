import shutil

import pytest
from platformdirs import user_cache_path
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab
from tests.support.debian import NotFetched, fetched_program
from tests.support.waiting import TIMEOUT_S

CHROMIUM_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    # No name resolves but these two, and both lead to the tests' own servers.
    "--host-resolver-rules=MAP other-site.test 127.0.0.1, MAP rebound.test 127.0.0.1,"
    " MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def find_browser(names, package, program, beside=()):
    """The one on PATH, or else Debian's. Without either the tests fail, and never skip."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    try:
        return fetched_program(package, program, user_cache_path("attestream", appauthor=False), beside)
    except NotFetched as error:
        why = f"the dashboard's tests need `{names[0]}` on PATH, and apt gave no {package}: {error}"
        return pytest.fail(why, pytrace=False)


@pytest.fixture(scope="session")
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = "usr/lib/chromium/chromium-headless-shell"
    return find_browser(names, "chromium-headless-shell", program, beside=["chromium-common"])


@pytest.fixture(scope="session")
def firefox():
    return find_browser(("firefox-esr", "firefox"), "firefox-esr", "usr/lib/firefox-esr/firefox-esr")


@pytest.fixture(scope="module")
def browser(chromium):
    """For one module only: while Playwright lives, this thread can run no other event loop."""
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def tab(browser, stack, namespace):
    """A new visitor on the test's namespace. Any error in the console fails the test."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, reduced_motion="reduce") as context:
        visitor = Tab(context.new_page(), stack.http_url, namespace)
        yield visitor
        assert visitor.unexpected_errors() == []
