"""`GET /metrics`. Services listen on no port, so any one gateway asks every instance over NATS."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple

import msgspec
import nats.errors
from litestar import Response, get
from litestar.types import ASGIApp, Message, Receive, Scope, Send
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream_contracts.errors import Refused
from attestream_contracts.log.subjects import admin_subject
from attestream_services.gateway.access.policy import OVERSEER, allow
from attestream_services.gateway.request import GatewayRequest
from attestream_services.gateway.responses import PROBLEM, TEXT, Problem
from attestream_services.runtime.instances import ask_every_instance
from attestream_services.runtime.metrics import Meter, Report, gauge_by
from attestream_services.runtime.requests import Responder
from attestream_services.runtime.startup import SERVICES

FURTHER_ANSWERS_S = 0.25
RESUBSCRIBE_S = 1.0


@get("/metrics", summary="Every service's metrics.", media_type=TEXT, **allow(OVERSEER))
async def metrics(request: GatewayRequest) -> Response[bytes]:
    return Response(
        await request.app.state.scraper.scrape(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    )


class Scraper:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.meter = Meter("gateway")
        self.meter.expect_every_code()
        classes = ("2xx", "4xx", "5xx")
        self._responses = self.meter.counter("http_responses", "Answers over HTTP.", "status", classes)

    async def scrape(self) -> bytes:
        reports = [await self.meter.report()]
        with suppress(Refused, nats.errors.Error):  # without a broker, every other service counts as away
            reports += await _gather(await self._client.link())
        return generate_latest(_Merged(merge(reports)))

    async def answer_other_gateways(self) -> None:
        subscribed: Link | None = None
        while True:
            with suppress(Refused, nats.errors.Error):
                if (link := await self._client.link()) is not subscribed:
                    accept = partial(Responder(link).accept, lambda _: self.meter.report())
                    await link.connection.subscribe(admin_subject("gateway", "metrics"), cb=accept)
                    subscribed = link
            await asyncio.sleep(RESUBSCRIBE_S)

    def measure(self, app: ASGIApp) -> ASGIApp:
        """Middleware. It times a request up to its answer's first byte, since some answers never end."""

        async def measured(scope: Scope, receive: Receive, send: Send) -> None:
            began, is_problem = perf_counter(), False

            async def noting(message: Message) -> None:
                nonlocal is_problem
                if message["type"] == "http.response.start":
                    self.meter.answered(scope.get("path_template", "none"), perf_counter() - began)
                    self._responses(f"{message['status'] // 100}xx").inc()
                    is_problem = (b"content-type", PROBLEM.encode()) in message["headers"]
                elif is_problem and message["type"] == "http.response.body":
                    self.meter.refused(msgspec.json.decode(message["body"], type=Problem).code)
                await send(message)

            await app(scope, receive, noting)

        return measured


async def _gather(link: Link) -> list[Report]:
    answers = await ask_every_instance(link, SERVICES, "metrics", Report, FURTHER_ANSWERS_S)
    return [report for reports in answers.values() for report in reports if report]


def merge(reports: Iterable[Report]) -> list[Metric]:
    """One family for each name. Instances on one machine are `name`, `name#2` and so on, oldest first."""
    distinct = {(each.service, each.machine, each.started, each.pid): each for each in reports}
    metrics: dict[str, Metric] = {}
    on_machine: Counter[tuple[str, str]] = Counter()
    for (service, machine, *_), report in sorted(distinct.items()):
        on_machine[service, machine] += 1
        nth = on_machine[service, machine]
        origin = {"service": service, "machine": machine if nth == 1 else f"{machine}#{nth}"}
        for family in report.families:
            metric = metrics.setdefault(family.name, Metric(family.name, family.about, family.type))
            for name, labels, value in family.samples:
                metric.add_sample(name, origin | labels, value)
    instances = dict.fromkeys(SERVICES, 0) | Counter(report.service for report in distinct.values())
    about = "Instances that answered this scrape."
    return [gauge_by("service", "instances", about, instances), *metrics.values()]


class _Merged(NamedTuple):
    metrics: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics
