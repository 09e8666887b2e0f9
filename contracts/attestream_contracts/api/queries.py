"""Reads. Each is a request on `attest.query.<namespace>.<name>`, whose body is one of these."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, get_args

from msgspec import Meta, Struct

from attestream_contracts import limits
from attestream_contracts.api.wire import Digests, LedgerId, Period
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.conversation import MessagePage
from attestream_contracts.holds.cover import MAX_COVERED_CHAINS, Covers
from attestream_contracts.holds.fold import Holds
from attestream_contracts.knowledge.views import FullProposal, KnowledgeChains, KnowledgePage
from attestream_contracts.log.data import Amount, Count, NamespaceSettings
from attestream_contracts.namespaces.erasure import (
    DigestBatch,
    Erasures,
    Expiring,
    Holders,
    Purge,
    Removal,
    SubjectBatch,
)
from attestream_contracts.profiles import views as profiles
from attestream_contracts.proof import evidence, witnessing
from attestream_contracts.runs import views as runs
from attestream_contracts.runs.approvals import Approvals
from attestream_contracts.runs.outcome import Claim, StopReason, TraceStatus
from attestream_contracts.runs.selection import Selection
from attestream_contracts.tracking.views import ItemState, ObservedMessages, TrackedItems, TrackingChains
from attestream_contracts.webhooks import hooks

AnswerT = TypeVar("AnswerT", covariant=True)
PageSize = Annotated[int, Meta(ge=1, le=limits.MAX_PAGE_ITEMS)]
Bucket = Literal["minute", "hour", "day"]
MAX_FILTER_VALUES = 100
ValueT = TypeVar("ValueT")
AnyOf: TypeAlias = Annotated[tuple[ValueT, ...], Meta(max_length=MAX_FILTER_VALUES)] | ValueT | None
TIMES = ("since", "until", "at", "before")
"""The fields that take a time, and so also a length of time before now, such as `24h`."""
LabelFilters = Annotated[tuple[str, ...], Meta(max_length=limits.MAX_LABEL_FILTERS)]
Producer = str | None
"""Answer as for the producer with this `authid`. For a producer it is always its own."""
LATEST = "latest"


class Query(
    Struct, Generic[AnswerT], frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    name: ClassVar[str]
    service: ClassVar[str]
    answer: ClassVar[type]

    after: str | None = None
    """A position, or `latest`: the answer waits until it reflects that much of the log."""


class Paged(Query[AnswerT], frozen=True, kw_only=True):
    cursor: str | None = None
    limit: PageSize = limits.DEFAULT_PAGE_ITEMS


QueryT = TypeVar("QueryT", bound=type[Query[Any]])
QUERIES: list[type[Query[Any]]] = []


def _served(name: str, *, by: str) -> Callable[[QueryT], QueryT]:
    """List a query under its name and its service. Its answer is the type that its base was given."""

    def listed(query: QueryT) -> QueryT:
        query.name, query.service = name, by
        (query.answer,) = get_args(query.__orig_bases__[0])  # type: ignore[attr-defined]
        QUERIES.append(query)
        return query

    return listed


@_served("runs", by="lineage")
class ListRuns(Paged[runs.RunPage], frozen=True, kw_only=True):
    """Runs that match every filter, each by any of its values.

    `since` and `until` bound the start, but with `failed` or `error` the time of the failure, and with
    `failed_tool` that of the call.
    """

    state: AnyOf[runs.RunState] = ()
    stop_reason: AnyOf[StopReason] = ()
    failed: bool = False
    """Only those that failed or are lost, whatever the cause."""
    error: AnyOf[str] = ()
    """A cause, as `stats` by error names it."""
    claim: AnyOf[Claim] = ()
    trace_status: AnyOf[TraceStatus] = ()
    flag: AnyOf[str] = ()
    tool: AnyOf[str] = ()
    failed_tool: AnyOf[str] = ()
    """A tool of which a call failed, however the run ended."""
    role: AnyOf[str] = ()
    model: AnyOf[str] = ()
    profile: AnyOf[str] = ()
    label: LabelFilters = ()
    """`key=value`, a key alone, or a lineage label such as `01-02`. All must match. Inherited ones count."""
    parent: AnyOf[str] = ()
    with_place: bool = False
    """Also give `newer` and `previous`, which costs a count of the pages before."""
    q: Annotated[str, Meta(max_length=limits.MAX_QUERY_CHARS)] | None = None
    """Words, and phrases in quotation marks, that must all occur in the run's names, messages or errors."""
    since: str | None = None
    until: str | None = None

    def wanted(self, name: str) -> tuple[str, ...]:
        """The values of a filter, which may have been given as one."""
        value = getattr(self, name)
        return (value,) if isinstance(value, str) else tuple(value or ())


@_served("run", by="lineage")
class GetRun(Query[runs.RunView], frozen=True, kw_only=True):
    """One run."""

    run: str
    producer: Producer = None


@_served("steps", by="lineage")
class ListSteps(Paged[runs.StepPage], frozen=True, kw_only=True):
    """A run's steps."""

    run: str
    producer: Producer = None


@_served("faults", by="lineage")
class ListFaults(Query[runs.Faults], frozen=True, kw_only=True):
    """A run's steps that failed, broke its contract or stand against its verdict, also while it runs."""

    run: str
    limit: PageSize = limits.DEFAULT_PAGE_ITEMS


@_served("messages", by="lineage")
class ListMessages(Paged[MessagePage], frozen=True, kw_only=True):
    """What was said in a run, each message once, with its tools' calls and results."""

    run: str
    producer: Producer = None


@_served("conversation", by="lineage")
class GetConversation(Paged[MessagePage], frozen=True, kw_only=True):
    """The messages of the runs that have this value as their label `conversation`."""

    conversation: str
    producer: Producer = None


@_served("lineage", by="lineage")
class GetLineage(Query[runs.Lineage], frozen=True, kw_only=True):
    """The whole tree that a run belongs to."""

    run: str


@_served("selection", by="lineage")
class SelectRuns(Query[Selection], frozen=True, kw_only=True):
    """Some `runs` with all below them, unless `alone`, and the runs that have or inherit every `label`."""

    runs: tuple[str, ...] = ()
    label: LabelFilters = ()
    alone: bool = False


@_served("holds", by="lineage")
class ListHolds(Paged[Holds], frozen=True, kw_only=True):
    """The holds that are in force."""

    released: bool = False
    """Also those that have been released."""


@_served("approvals", by="lineage")
class ListApprovals(Paged[Approvals], frozen=True, kw_only=True):
    """The calls that wait for a person's approval, each with its exact arguments."""

    run: str | None = None
    approval_id: str | None = None
    decided: bool = False
    """Also those that were approved, rejected or withdrawn."""
    producer: Producer = None


@_served("annotations", by="lineage")
class ListAnnotations(Paged[runs.Annotations], frozen=True, kw_only=True):
    """The notes, scores and labels that were added to a run."""

    run: str


@_served("covers", by="lineage")
class GetCovers(Query[Covers], frozen=True, kw_only=True):
    """Which holds keep each of some chains from being erased."""

    subjects: Annotated[tuple[str, ...], Meta(max_length=MAX_COVERED_CHAINS)] = ()


@_served("webhooks", by="lineage")
class ListWebhooks(Query[hooks.Webhooks], frozen=True, kw_only=True):
    """The namespace's webhooks, without their secrets."""


@_served("add_webhook", by="lineage")
class AddWebhook(Query[hooks.IssuedWebhook], frozen=True, kw_only=True):
    """Adds a webhook, which is told of what happens from now on. To add the same again gives the same."""

    url: str
    on: tuple[hooks.Occasion, ...] = ()
    cost_usd: Amount | None = None
    format: hooks.BodyFormat = "standard"

    def __repr__(self) -> str:
        return f"AddWebhook(on={self.on!r})"  # a URL can hold a secret


@_served("remove_webhook", by="lineage")
class RemoveWebhook(Query[hooks.Webhook], frozen=True, kw_only=True):
    """Removes a webhook."""

    webhook: str


ADMINS_QUERIES = {query.name for query in (ListWebhooks, AddWebhook, RemoveWebhook)}


@_served("trace", by="traces")
class GetTrace(Query[runs.TraceText], frozen=True, kw_only=True):
    """A run's `.trace.md`, whether or not it is exported."""

    run: str


@_served("cancellation", by="supervisor")
class GetCancellation(Query[runs.Cancellation], frozen=True, kw_only=True):
    """Waits up to `wait` seconds for a run to be asked to stop, or to stop."""

    run: str
    wait: Annotated[float, Meta(ge=0, le=limits.MAX_POLL_S)] = limits.DEFAULT_POLL_S
    producer: Producer = None


@_served("stats", by="lineage")
class GetStats(Query[runs.Stats], frozen=True, kw_only=True):
    """Outcomes, tokens and durations by group. A run counts when it began, or by `error` when it failed."""

    bucket: Bucket | None = None
    by: tuple[str, ...] = ()
    """`role`, `model`, `label:KEY`, `error` for failed and lost runs alone, or `tool` for tool calls."""
    label: LabelFilters = ()
    """Only the runs that `GET /runs` finds by these."""
    since: str | None = None
    until: str | None = None


@_served("profiles", by="axes")
class ListProfiles(Paged[profiles.ProfilePage], frozen=True, kw_only=True):
    """The profiles that have history."""


@_served("axes", by="axes")
class ListAxes(Query[profiles.Axes], frozen=True, kw_only=True):
    """The axes of a profile that have history."""

    profile: str


@_served("trajectory", by="axes")
class GetTrajectory(Paged[profiles.Trajectory], frozen=True, kw_only=True):
    """The changes of one axis of a profile, or of all its axes."""

    profile: str
    axis: str | None = None


class ListDigests(Paged[Digests], frozen=True, kw_only=True):
    period: Period = "day"


@_served("digests", by="lineage")
class ListRunDigests(ListDigests, frozen=True, kw_only=True):
    """A line for each day or week of the namespace's runs."""


@_served("tracking_digests", by="tracking")
class ListTrackingDigests(ListDigests, frozen=True, kw_only=True):
    """A line for each day or week of a tracking chain."""

    tracking: str


@_served("tracking_chains", by="tracking")
class ListTracking(Paged[TrackingChains], frozen=True, kw_only=True):
    """The tracking chains."""


@_served("tracking", by="tracking")
class GetTracking(Paged[TrackedItems], frozen=True, kw_only=True):
    """The items of a tracking chain, each with its evidence and its history."""

    tracking: str
    state: ItemState | None = None
    item: str | None = None


@_served("observations", by="tracking")
class ListObservations(Paged[ObservedMessages], frozen=True, kw_only=True):
    """The messages that were observed on a tracking chain."""

    tracking: str
    seq: Count | None = None
    """Only that of this entry, as an item's `evidence` names it."""


@_served("knowledge_chains", by="knowledge")
class ListKnowledge(Paged[KnowledgeChains], frozen=True, kw_only=True):
    """The knowledge chains."""


@_served("knowledge", by="knowledge")
class GetKnowledge(Paged[KnowledgePage], frozen=True, kw_only=True):
    """The live items of a knowledge chain, and its proposals."""

    knowledge: str
    only: Literal["items", "proposals"] | None = None
    history: bool = False
    """Also the items that were superseded or retracted."""
    pending: bool = False
    """Only the valid proposals that await a decision."""


@_served("proposal", by="knowledge")
class GetProposal(Query[FullProposal], frozen=True, kw_only=True):
    """One proposal, with its task, its output and its writes."""

    knowledge: str
    proposal: str
    producer: Producer = None


@_served("axis_runs", by="axes")
class ListAxisRuns(Paged[profiles.AxisRunPage], frozen=True, kw_only=True):
    """A profile's runs, each with the value of one axis that it started under."""

    profile: str
    axis: str
    under: Count | None = None
    """Only the runs under the change with this `seq`; 0 for those that saw no value."""


@_served("profile", by="axes")
class GetProfile(Query[profiles.ProfileState], frozen=True, kw_only=True):
    """A profile's axes and policies: as they stand, as they stood `at` a time, or as a `run` saw them."""

    profile: str | None = None
    """If left out, the run's, or else `default`."""
    at: str | None = None
    run: str | None = None


@_served("policies", by="axes")
class ListPolicies(Query[profiles.Policies], frozen=True, kw_only=True):
    """The policies of a profile that have history."""

    profile: str


@_served("policy_history", by="axes")
class GetPolicyHistory(Paged[profiles.PolicyHistory], frozen=True, kw_only=True):
    """The changes of one policy of a profile, or of all its policies, each with a diff."""

    profile: str
    policy: str | None = None
    section: str | None = None


@_served("settings", by="ledger")
class GetSettings(Query[NamespaceSettings], frozen=True, kw_only=True):
    """The namespace's settings."""


@_served("ledger_id", by="ledger")
class GetLedgerId(Query[LedgerId], frozen=True, kw_only=True):
    """Which ledger this is. The SDK sends spooled events only to the ledger that they were written for."""


@_served("rates", by="ledger")
class GetRates(Query[runs.ModelRates], frozen=True, kw_only=True):
    """The rates at which a model's calls are priced now."""

    model: str
    provider: str | None = None


@_served("lines", by="ledger")
class ReadLines(Query[bytes], frozen=True, kw_only=True):
    """Stored lines of one chain, or of the namespace, in stream order, a page at a time."""

    subject: str | None = None
    cursor: str | None = None
    """Begin after this position."""
    until: str | None = None
    """End at this position, and not at the present end."""
    last: PageSize | None = None
    """Begin this many lines before the end."""
    content: bool = False
    """Put each entry's content back into its `data`. Such a line no longer has the entry's hash."""
    disclosed: bool = False
    """Give each stored line, and after a tab its salt in hex and its content."""
    page_bytes: evidence.Ordinal | None = None
    """End a page with the commit that takes it to this size, if that is less than usual."""


@_served("attachment", by="ledger")
class ReadAttachment(Query[bytes], frozen=True, kw_only=True):
    """An attachment's 32-byte salt and then its JSON, a page at a time."""

    digest: str
    cursor: str | None = None
    producer: Producer = None


@_served("checkpoint", by="notary")
class GetCheckpoint(Query[evidence.Signed], frozen=True, kw_only=True):
    """The newest signed checkpoint. With `after`, it is refused once the notary has stopped signing."""


@_served("keys", by="notary")
class GetKeys(Query[evidence.Keys], frozen=True, kw_only=True):
    """The ledger's verifier keys, newest first."""


@_served("inclusion", by="notary")
class ListInclusions(Paged[evidence.Inclusions], frozen=True, kw_only=True):
    """A chain's entries, or the one at `seq`, each with its inclusion proof in the tree of `size` lines."""

    kind: str
    id: str
    seq: evidence.Ordinal | None = None
    size: evidence.Ordinal | None = None


@_served("excerpts", by="notary")
class ListExcerpts(Paged[evidence.Inclusions], frozen=True, kw_only=True):
    """Like `inclusion`, for many chains or entries in turn. It passes over those that the log lacks."""

    excerpts: Annotated[tuple[evidence.Excerpt, ...], Meta(max_length=evidence.MAX_EXCERPTS)]
    size: evidence.Ordinal | None = None


@_served("consistency", by="notary")
class GetConsistency(Query[evidence.Consistency], frozen=True, kw_only=True):
    """The proof that the tree of `size` lines, or the newest, extends the tree of `old_size`."""

    old_size: evidence.Ordinal
    size: evidence.Ordinal | None = None


@_served("cosigned", by="notary")
class GetCosigned(Query[witnessing.Cosigned], frozen=True, kw_only=True):
    """A checkpoint with its cosignatures: the newest, the last `before` a time, or the first `since` one."""

    size: Count | None = None
    """It covers at least this many lines."""
    before: str | None = None
    since: str | None = None
    policy: witnessing.PolicyText | None = None
    """Whose cosignatures it needs, if not the notary's own quorum."""
    wait: Annotated[float, Meta(ge=0, le=witnessing.MAX_WAIT_S)] = 0
    """If there is none yet, the witnesses are asked at once, and have this many seconds."""


@_served("witnesses", by="notary")
class GetWitnesses(Query[witnessing.Witnesses], frozen=True, kw_only=True):
    """Who cosigns the namespace's checkpoints, what keeps any from it, and a policy that names them."""


@_served("offer", by="notary")
class GetOffer(Query[witnessing.Offer], frozen=True, kw_only=True):
    """The checkpoint that a monitor should cosign now."""


@_served("cosign", by="notary")
class AddCosignature(Query[witnessing.Cosigned], frozen=True, kw_only=True):
    """Hands over a monitor's cosignature of an offer. Its first enrols the monitor."""

    offer: int
    key: Annotated[str, Meta(max_length=256)]
    cosignature: Annotated[str, Meta(max_length=512)]


class Attesting(Query[AnswerT], frozen=True, kw_only=True):
    checkpoint: Annotated[str, Meta(max_length=64 * limits.KIB)] | None = None
    """Answer as of this signed checkpoint, and not the newest, and append a claim of that answer."""


@_served("manifest", by="notary")
class GetManifest(Attesting[evidence.Attested], frozen=True, kw_only=True):
    """A checkpoint, and the signed length and head of each chain that a run's evidence must hold."""

    run: str
    tree: bool = False


@_served("bundle_manifest", by="notary")
class GetBundleManifest(Attesting[evidence.Selected], frozen=True, kw_only=True):
    """A checkpoint, and the chains that a bundle must hold, with their signed digest."""

    of: LabelQuery


@_served("erasures", by="ledger")
class GetErasures(Query[Erasures], frozen=True, kw_only=True):
    """Which of some attachments are erased, with when and why. It reflects every erasure so far."""

    digests: DigestBatch
    producer: Producer = None


@_served("removal", by="attachments")
class GetRemoval(Query[Removal], frozen=True, kw_only=True):
    """Which of some attachments are erased, and how many of those have yet to be removed."""

    digests: DigestBatch
    producer: Producer = None


@_served("purge", by="attachments")
class GetPurge(Query[Purge], frozen=True, kw_only=True):
    """How far the removal of these chains' erased content has got."""

    subjects: SubjectBatch


@_served("expiring", by="attachments")
class GetExpiring(Query[Expiring], frozen=True, kw_only=True):
    """What `erase_after_days` would erase at once, if it were set to `days`, and nothing were held."""

    days: Annotated[float, Meta(gt=0, le=36500)]


@_served("holders", by="attachments")
class GetHolders(Query[Holders], frozen=True, kw_only=True):
    """The chains that share each of some attachments, because a continuation has inherited it."""

    digests: DigestBatch
    every: bool = False
    """Also the chain of each attachment that is not shared."""


class GetEvidence(Query[evidence.EvidenceFile], frozen=True, kw_only=True):
    """A run's evidence file; with `tree`, its ancestors and descendants too."""

    # No service answers this on NATS: whoever asks puts the file together from the notary's answers.
    name, service, answer = "evidence", "notary", evidence.EvidenceFile

    run: str
    tree: bool = False
    content: bool = True
    attachments: bool = False
    claim: bool = False
    """If the namespace has witnesses: append a claim, so that the file can pass under a policy."""
