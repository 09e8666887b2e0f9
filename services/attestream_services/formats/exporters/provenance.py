"""Runs as W3C PROV-JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import count, pairwise
from tempfile import SpooledTemporaryFile
from typing import IO

from msgspec.structs import asdict

from attestream_contracts.jsontext import encode, is_null, text_of
from attestream_contracts.limits import MIB
from attestream_contracts.log.subjects import escape
from attestream_contracts.runs.cost import known_cost
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.times import format_time, to_datetime

MAX_SECTION_BYTES_IN_MEMORY = 4 * MIB

Attributes = dict[str, object]

_KINDS_OF_ID = ("run", "step", "data", "agent", "profile")
_OF_A_RUN = ("state", "role", "model", "stop_reason", "completion_claim", "trace_status", "step_count")
_OF_A_STEP = ("kind", "status", "model", "time")


class ProvenanceWriter(ExitStack):
    """The format groups records by kind, so each kind waits in a temporary file until `document`."""

    def __init__(self, namespace: str) -> None:
        super().__init__()
        self._namespace = namespace
        self._sections: dict[str, IO[bytes]] = {}
        self._relations = count(1)
        self._agents: set[str] = set()
        self._profiles: defaultdict[str, set[int]] = defaultdict(set)

    def add_run(self, run: RunView) -> None:
        activity = _run_id(run.id)
        end = None if run.stop_reason == "lost" else run.stopped_at
        times = {"prov:startTime": _time(run.started_at), "prov:endTime": _time(end)}
        facts = {name: getattr(run, name) for name in _OF_A_RUN} | asdict(run.usage)
        facts["cost_usd"] = known_cost(run.usage)
        facts |= {"flag": run.flags, "label": [f"{key}={value}" for key, value in run.labels.items()]}
        self._add("activity", activity, _described("attest:Run", run.id, facts) | times)
        self._relate("wasAssociatedWith", activity=activity, agent=self._agent(run), plan=self._plan(run))
        if run.parent is not None and run.relation == "spawned":
            self._relate("wasStartedBy", activity=activity, starter=_run_id(run.parent))
        elif run.parent is not None:
            self._relate("wasInformedBy", informed=activity, informant=_run_id(run.parent))
        given = {name: text_of(value) for name, value in run.contract.items()}
        made = {"summary": run.summary, "result": None if is_null(run.result) else text_of(run.result)}
        for field in ("input", "task", "context"):
            self._add_data("used", run, field, given.get(field))
        for field, text in made.items():
            self._add_data("wasGeneratedBy", run, field, text)
        if run.cancel and run.stop_reason == "user_cancelled":  # a request that was not heeded ended nothing
            entity = f"data:{escape(run.id)}.cancel"
            self._add("entity", entity, _described("attest:CancelRequest", "cancel", asdict(run.cancel)))
            self._relate("wasEndedBy", activity=activity, trigger=entity, time=_time(run.stopped_at))

    def add_step(self, run: RunView, step: StepView) -> None:
        number = int(text_of(step["number"]))
        activity = f"step:{escape(run.id)}.{number}"
        facts: Attributes = {name: text_of(step[name]) for name in _OF_A_STEP if name in step}
        facts["number"] = number
        self._add("activity", activity, _described("attest:Step", text_of(step["name"]), facts))
        self._relate("wasStartedBy", activity=activity, starter=_run_id(run.id))

    def document(self) -> Iterator[bytes]:
        """In pieces that each end between two characters."""
        for subject, seqs in self._profiles.items():
            for earlier, later in pairwise(_profile_id(subject, seq) for seq in sorted(seqs)):
                self._relate("wasDerivedFrom", generatedEntity=later, usedEntity=earlier)
        prefixes = {kind: f"urn:attestream:{self._namespace}:{kind}:" for kind in _KINDS_OF_ID}
        yield b'{"prefix":%b' % encode({"attest": "urn:attestream:terms:"} | prefixes)
        for kind, section in self._sections.items():
            yield b',\n"%b":{\n' % kind.encode()
            section.seek(0)
            yield from section
            yield b"\n}"
        yield b"}\n"

    def _agent(self, run: RunView) -> str:
        agent = f"agent:{escape(run.role or '')}@{escape(run.model or '')}"
        if agent not in self._agents:
            self._agents.add(agent)
            name, facts = run.role or run.model or "unnamed", {"role": run.role, "model": run.model}
            self._add("agent", agent, _described("prov:SoftwareAgent", name, facts))
        return agent

    def _plan(self, run: RunView) -> str | None:
        pin = run.profile_at_start
        if pin is None or pin.seq == 0:
            return None
        plan = _profile_id(pin.subject, pin.seq)
        if pin.seq not in self._profiles[pin.subject]:
            self._profiles[pin.subject].add(pin.seq)
            facts = {"seq": pin.seq, "hash": pin.hash}
            self._add("entity", plan, _described("prov:Plan", pin.subject, facts))
        return plan

    def _add_data(self, relation: str, run: RunView, field: str, text: str | None) -> None:
        """An attachment goes by its digest, so what was private stays in the ledger."""
        attachment = run.attachments.get(field)
        if attachment or text is not None:
            entity = f"data:{escape(run.id)}.{field}"
            described = _described("attest:Data", field, {"digest": attachment and attachment.digest})
            self._add("entity", entity, described | {"prov:value": text})
            self._relate(relation, activity=_run_id(run.id), entity=entity)

    def _relate(self, kind: str, **members: str | None) -> None:
        attributes: Attributes = {f"prov:{name}": each for name, each in members.items()}
        self._add(kind, f"_:r{next(self._relations)}", attributes)

    def _add(self, kind: str, identifier: str, attributes: Attributes) -> None:
        if kind in self._sections:
            self._sections[kind].write(b",\n")
        else:
            section = SpooledTemporaryFile(MAX_SECTION_BYTES_IN_MEMORY)  # noqa: SIM115
            self._sections[kind] = self.enter_context(section)
        stated = {name: value for name, value in attributes.items() if value not in (None, (), [])}
        self._sections[kind].write(b"%b:%b" % (encode(identifier), encode(stated)))


def _described(type: str, label: str, facts: Mapping[str, object]) -> Attributes:
    ours = {f"attest:{name}": value for name, value in facts.items()}
    return {"prov:type": {"$": type, "type": "xsd:QName"}, "prov:label": label, **ours}


def _run_id(run_id: str) -> str:
    return f"run:{escape(run_id)}"


def _profile_id(subject: str, seq: int) -> str:
    return f"profile:{escape(subject.partition('/')[2])}.{seq}"


def _time(time: str | None) -> str | None:
    return None if time is None else format_time(to_datetime(time))
