"""All that is recorded can be reached and read, and a page keeps the visitor's place."""

import re

from playwright.sync_api import expect

from tests.support.history import axis_changed, event, spawned_by, started, step, stopped


def at(second, sent):
    return sent | {"time": f"2026-05-22T10:{second // 60:02}:{second % 60:02}Z"}


def test_a_child_between_two_pages_and_the_end_of_a_long_reason_are_shown(tab, api):
    reason = f"Traceback: {'in a frame, ' * 200}KeyError: the cause"
    api.record(
        at(0, started("r")),
        *(at(2 * n, step("r", f"work {n}")) for n in range(1, 203)),
        at(401, started("between", parent=spawned_by("r"))),
        at(500, stopped("r", reason)),
    )
    api.read("/runs")
    tab.open("runs/r/timeline")
    expect(tab.page.get_by_role("list", name="Steps", exact=True).get_by_role("link")).to_have_text(
        ["between"]
    )
    expect(tab.card("What the run reported").locator("q")).to_contain_text("KeyError: the cause")
    tab.page.get_by_label("Page of steps").select_option("2")
    expect(tab.page.locator(".timeline [data-row]")).to_contain_text(["work 201", "work 202"])
    expect(tab.link("between")).to_have_count(0)


def test_an_item_keeps_its_evidence_under_500_newer_messages(tab, api):
    def on_chain(type, **data):
        return event(f"tracking.{type}", "tracking/t", data)

    api.record(
        on_chain("opened", item_id="i", text="Renew the lease"),
        on_chain("observed", obs_id="proof", sender="ana", text="It is renewed.", about=["i"]),
        on_chain("resolved", item_id="i", evidence={"obs_id": "proof"}),
        *(on_chain("observed", obs_id=f"m{n}", sender="bo", text="Chatter") for n in range(501)),
    )
    api.read("/tracking")
    tab.open("tracking")
    expect(tab.page.get_by_label("Evidence")).to_contain_text("It is renewed.")


def test_an_axis_leads_to_all_its_runs_and_stays_when_another_sorts_first(tab, api):
    api.record(axis_changed("main"), *(started(f"r{n}", profile="main") for n in range(25)))
    api.read("/profiles")
    tab.open("axes")
    tab.main.locator("summary").click()
    tab.button("Show older runs").click()
    expect(tab.link("r0")).to_be_visible()

    api.record(axis_changed("main", "automation_level", "high"), axis_changed("another"))
    expect(tab.page.get_by_role("link", name="automation_level")).to_be_visible()
    profiles = tab.page.get_by_label("profile", exact=True)
    expect(profiles.get_by_role("option")).to_have_text(["another", "main"])
    expect(tab.link("r0")).to_be_visible()
    profiles.press("ArrowUp")
    expect(tab.main).to_contain_text("No run started under this value")
    expect(profiles).to_be_focused()


def test_a_list_keeps_its_filters_its_range_and_the_place_in_it(tab, api):
    api.record(*(at(n, started(f"r{n}", role="clerk")) for n in range(120)), started("today", role="clerk"))
    api.read("/runs")
    tab.open("runs?role=clerk&utm_source=x")
    footer = tab.main.locator("footer")
    expect(footer).to_contain_text("1 to 50 of 121 runs")
    tab.page.get_by_label("Started before").fill("2026-05-24")
    expect(footer).to_contain_text("1 to 50 of 120 runs")
    expect(tab.page.get_by_label("Started before")).to_have_value("2026-05-24")
    for link, shown in (("Older", "51 to 100"), ("Older", "101 to 120"), ("Newer", "51 to 100")):
        tab.link(link).click()
        expect(footer).to_contain_text(shown)

    tab.link("r25").click()
    expect(tab.outcome).to_be_visible()
    tab.page.go_back()
    expect(tab.link("r25")).to_be_focused()
    expect(tab.link("r25")).to_be_in_viewport()
    tab.link("r25").click()
    tab.main.get_by_role("link", name="Runs", exact=True).click()
    expect(footer).to_contain_text("51 to 100 of 120 runs")
    tab.link("Newer").click()
    expect(footer).to_contain_text("1 to 50 of 120 runs")
    tab.page.get_by_label("Started from").fill("2026-02-30")
    expect(tab.page.get_by_role("alert")).to_contain_text("is not a time")
    tab.expect_errors("400", "422")


def test_fast_typing_reaches_the_search_and_opens_no_run_of_the_old_list(tab, api):
    api.record(started("a", input="triage the queue"), started("b", input="Something else"))
    api.read("/runs")
    tab.open("tracking")
    expect(tab.connection).to_have_text("Live")
    tab.page.keyboard.type("/triage")
    expect(tab.page.get_by_label("Search runs")).to_have_value("triage")
    expect(tab.page.locator("html")).to_have_attribute("data-theme", "system")
    expect(tab.page.locator("tbody tr")).to_have_count(1)

    held = []
    tab.page.route(re.compile("q=else"), lambda route: held.append(route), times=1)
    tab.page.get_by_label("Search runs").select_text()
    with tab.page.expect_request(re.compile("q=else")):
        tab.page.keyboard.type("else\n\n")
    expect(tab.page.get_by_label("Search runs")).to_be_focused()
    held[0].continue_()
    expect(tab.link("Something else")).to_be_focused()


def test_the_namespace_switcher_keeps_the_focus(tab, api):
    api.record(started("r"))
    api.read("/runs")
    tab.namespace = "0-empty"
    tab.open("runs")
    switcher = tab.page.get_by_label("Namespace")
    expect(switcher).to_contain_text(api.namespace)
    switcher.press("ArrowDown")
    expect(tab.page).not_to_have_url(re.compile("0-empty"))
    expect(tab.connection).to_have_text("Live")
    expect(switcher).to_be_focused()


def test_the_overview_shows_the_services_while_runs_cannot_be_read_and_says_utc(tab, api):
    api.record(started("r"))
    api.read("/runs")
    held = []
    tab.page.route("**/stats", lambda route: held.append(route), times=1)
    tab.open("?range=30d")
    expect(tab.card("Services")).to_contain_text("lineage")
    expect(tab.card("Outcomes")).to_have_count(0)
    held[0].continue_()
    expect(tab.card("Outcomes").locator(".axis-x")).to_contain_text("UTC")


CUT_OFF = """() => [...document.querySelectorAll("main :is(.tag, .badge, .name, time), .top select")]
    .filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth
        || each.scrollHeight > each.clientHeight + 1 && each.clientHeight
        || each.getBoundingClientRect().right > innerWidth)
    .map(each => each.textContent)"""


def test_labels_tools_and_the_namespace_are_legible_on_a_phone_and_a_laptop(tab, api):
    labels = {"team": "payments", "customer": "acme-industries", "env": "production"}
    tool = "mcp__github_enterprise__pull_request_review_{}_comment"
    api.record(
        started("0123456789abcdef" * 2, input="A question " * 20, labels=labels),
        started("r", input="Review " * 20, parent=spawned_by("0123456789abcdef" * 2)),
        *(step("r", tool.format(verb), kind="tool") for verb in ("create", "delete")),
        stopped("r", claim="partial"),
    )
    api.read("/runs")
    for width in (360, 1280):
        tab.page.set_viewport_size({"width": width, "height": 800})
        for path, awaited in {"runs": "team=payments", "runs/r/timeline": "delete_comment"}.items():
            tab.open(path)
            expect(tab.main).to_contain_text(awaited)
            assert tab.page.evaluate(CUT_OFF) == [], (width, path)
        assert tab.page.get_by_label("Namespace").bounding_box()["width"] > 130
