import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import Tab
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


@pytest.fixture(scope="session")
def chromium():
    if program := shutil.which("chromium") or shutil.which("chromium-browser"):
        return program
    missing = "the dashboard's tests need `chromium` on PATH; on Debian, `apt-get install chromium`"
    return pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)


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
