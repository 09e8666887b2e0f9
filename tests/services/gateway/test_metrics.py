import json
import re

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from attestream_services.gateway.app import create_app
from attestream_services.runtime.startup import SERVICES
from tests.support import REPOSITORY
from tests.support.docs import page
from tests.support.history import started, step
from tests.support.waiting import async_wait_until, wait_until

ALERTS = yaml.safe_load((REPOSITORY / "deploy/prometheus-alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((REPOSITORY / "deploy/grafana-dashboard.json").read_text())["panels"]


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200
        self.text = response.text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        named = (each for each in self.samples if each.name == f"attestream_{name}")
        return [each.value for each in named if labels.items() <= each.labels.items()]


@pytest.fixture
async def scrape(services):
    transport = httpx.ASGITransport(create_app(services.client))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:

        async def get():
            return Scrape(await http.get("/metrics"))

        yield get


@pytest.fixture
def whole(api, stack):
    api.record(started("private-name"), step("private-name"))
    api.read("/runs/private-name")
    api.get("/private-path")
    return wait_until(
        lambda: all((found := Scrape(stack.http.get("/metrics"))).values("instances")) and found
    )


async def test_events_are_counted_by_what_became_of_them(services, scrape):
    await services.start("ledger", "lineage")
    once = step("r") | {"id": "once"}
    await services.append(started("r"), once, once, step("absent"), {"type": "nonsense", "subject": "run/r"})

    async def caught_up():
        return (found := await scrape()).values("runs", state="running") == [1] and found

    found = await async_wait_until(caught_up)
    appends = [found.values("appends_total", result=each) for each in ("stored", "duplicate", "refused")]
    assert appends == [[2], [1], [2]]
    assert found.values("refusals_total", service="ledger", code="run_not_started") == [1]
    assert found.values("refusals_total", service="ledger", code="unknown_type") == [1]
    assert found.values("refusals_total", code="forbidden") == [0, 0]  # so that a rate sees the first one
    assert found.values("request_seconds_count", request="append") == [1]
    assert found.values("lag_commits", service="lineage") == [0]
    assert found.values("runs", state="lost") == [0]


async def test_the_gateway_counts_its_own_refusals_and_failures(services, monkeypatch):
    monkeypatch.setattr("attestream_services.gateway.app.readiness", lambda _: 1 / 0)
    monkeypatch.setattr("attestream_services.runtime.instances.FIRST_ANSWERS_S", 0)
    transport = httpx.ASGITransport(create_app(services.client), raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        for path in ("/api/v1/default/runs?misspelt=1", "/readyz"):
            await http.get(path)
        found = Scrape(await http.get("/metrics"))
    for code in ("invalid_request", "internal"):
        assert found.values("refusals_total", service="gateway", code=code) == [1]
    assert found.values("http_responses_total", status="5xx") == [1]


async def test_each_instance_has_series_of_its_own_and_an_absent_service_counts_zero(services, scrape):
    await services.start("ledger", "ledger")

    async def both():
        return (found := await scrape()).values("instances", service="ledger") == [2] and found

    found = await async_wait_until(both)
    assert found.values("instances", service="notary") == [0]
    assert found.values("ready", service="ledger") == [1, 1]
    series = [(each.name, *sorted(each.labels.items())) for each in found.samples]
    assert len(series) == len(set(series))


async def test_without_a_broker_the_gateway_still_says_who_is_away(broker, scrape):
    broker.kill()
    found = await scrape()
    assert {name: found.values("instances", service=name) for name in SERVICES} == {
        name: [name == "gateway"] for name in SERVICES
    }


def test_no_label_holds_what_a_user_chose(whole, namespace):
    assert whole.values("request_seconds_count", request="/api/v1/{namespace}/runs/{run}")
    assert namespace not in whole.text
    assert "private" not in whole.text


def test_the_alerts_and_the_grafana_dashboard_name_only_metrics_and_labels_that_exist(whole):
    expressions = [rule["expr"] for rule in ALERTS]
    expressions += [target["expr"] for panel in PANELS for target in panel["targets"]]
    for expression in expressions:
        ((name, selector),) = re.findall(r"(attestream_\w+)(?:{(.*?)})?", expression)
        samples = [each for each in whole.samples if each.name == name]
        assert samples, expression
        for grouping in re.findall(r"by \((.*?)\)", expression):
            assert set(grouping.split(", ")) <= samples[0].labels.keys(), expression
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', selector):
            assert set(values.split("|")) <= {each.labels[label] for each in samples}, expression


def test_the_manual_explains_every_metric_and_alert(whole):
    names = {family.name for family in whole.families if not family.name.startswith("attestream_process")}
    names |= {rule["alert"] for rule in ALERTS}
    assert [name for name in names if f"| `{name}" not in page("docs/operating.md")] == []
