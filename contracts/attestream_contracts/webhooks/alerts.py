"""What a webhook is told. An alert is read off a run as it stands, and holds none of its content."""

from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from html import escape as escape_markup
from typing import NamedTuple

from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import Flag
from attestream_contracts.log.subjects import escape
from attestream_contracts.runs.approvals import Approval
from attestream_contracts.runs.bounds import TREE_BREACHES
from attestream_contracts.runs.failures import FAILURES
from attestream_contracts.runs.fold import Run
from attestream_contracts.runs.views import RunView
from attestream_contracts.text import shorten
from attestream_contracts.times import parse_time
from attestream_contracts.webhooks.hooks import Occasion, Webhook

MAX_SLACK_CHARS = 2000

_TYPES: dict[Occasion, str] = {
    "lost": "run.lost",
    "failed": "run.failed",
    "flagged": "run.flagged",
    "cost": "run.over_cost",
    "approval": "approval.waiting",
    "alarm": "notary.alarm",
}
_SHOWN = (
    *("parent", "role", "model", "labels", "state"),
    *("stop_reason", "error_type", "completion_claim", "trace_status", "flags"),
)


class Alert(NamedTuple):
    occasion: Occasion
    about: tuple[str, ...]
    """What tells it from every other of its occasion. It stays the same as the run goes on."""
    time: str
    sentence: str
    data: dict[str, object]
    page: str = ""
    """In the dashboard, below the namespace."""

    def id_for(self, hook: Webhook) -> str:
        return f"msg_{blake2b(encode((hook.id, self.occasion, self.about)), digest_size=16).hexdigest()}"


def alerts_of(
    changed: Sequence[Run], above: Sequence[Run], pending: Callable[[str], list[Approval]], hook: Webhook
) -> Iterator[Alert]:
    """Each run comes with its inherited labels and `tree_usage`.

    Those `above` spawned the others, and have not changed. So only what their trees spent can be news.
    """
    ids, unchanged = {run.id for run in (*changed, *above)}, {run.id for run in above}
    for run in (*changed, *above):
        if _is_news(run, hook):
            is_top = run.relation != "spawned" or run.parent not in ids
            found = _occasions(run, pending(run.id) if run.pending else [], hook.cost_usd if is_top else None)
            alerts = (_alert(run, *each) for each in found if each[0] in hook.on)
            yield from filter(_is_of_spending, alerts) if run.id in unchanged else alerts


def _is_of_spending(alert: Alert) -> bool:
    return alert.occasion == "cost" or alert.data.get("flag") in TREE_BREACHES


def _is_news(run: Run, hook: Webhook) -> bool:
    """History is not. Spans from a file look like an exporter's, so only their time can tell."""
    if run.chain.startswith("otel/"):
        return parse_time(run.updated_at).key >= parse_time(hook.created_at).key
    return not (run.imported or run.is_dry)


def _alert(
    run: RunView, occasion: Occasion, about: tuple[str, ...], said: str, more: dict[str, object]
) -> Alert:
    usage = run.tree_usage or run.usage
    shown = {"run": run.id, **{name: getattr(run, name) for name in _SHOWN}}
    shown |= {"cost_usd": usage.cost_usd, "unpriced_calls": usage.unpriced_calls}
    return Alert(
        occasion, about, run.updated_at, f"Run {run.id} {said}", shown | more, f"/runs/{escape(run.id)}"
    )


def _occasions(
    run: RunView, pending: list[Approval], limit_usd: float | None
) -> Iterator[tuple[Occasion, tuple[str, ...], str, dict[str, object]]]:
    """Later spans can move a call to another run of its trace, so flags and costs are told by the chain."""
    if "lost" in (run.state, run.stop_reason):
        yield "lost", (run.id, run.updated_at), "is lost", {}
    if run.stop_reason in FAILURES:
        yield "failed", (run.id,), f"failed: {run.error_type or run.stop_reason}", {}
    for flag in run.flags:
        if flag != Flag.PARENT_ABSENT:  # as is every span that comes before its parent
            yield "flagged", (run.chain, flag), f"is flagged {flag}", {"flag": flag}
    for request in pending:
        asked: dict[str, object] = {
            name: getattr(request, name) for name in ("approval_id", "tool", "expires_at")
        }
        said = f"waits for approval {request.approval_id} of the tool {request.tool}"
        yield "approval", (run.id, request.approval_id), said, asked
    cost = (run.tree_usage or run.usage).cost_usd
    if limit_usd is not None and cost > limit_usd:
        yield "cost", (run.chain,), f"has cost ${cost:g}, over ${limit_usd:g}", {"over_usd": limit_usd}


def alarm_of(checkpoint: str, problem: str, time: str) -> Alert:
    """The notary has stopped signing. `checkpoint` is the last that it signed."""
    text = checkpoint.partition("\n\n")[0]  # without its signature, which a new key changes
    return Alert("alarm", (text,), time, problem[:1].upper() + problem[1:], {"problem": problem})


def body_of(alert: Alert, hook: Webhook, namespace: str, gateway: str) -> bytes:
    link = f"{gateway}/#/{namespace}{alert.page}"
    if hook.format == "standard":
        data = {"namespace": namespace, **alert.data, "link": link}
        return encode({"type": _TYPES[alert.occasion], "timestamp": alert.time, "data": data})
    labels = alert.data.get("labels")
    named = [f"{key}={value}" for key, value in labels.items()] if isinstance(labels, dict) else []
    said = shorten(f"{alert.sentence} ({', '.join([f'namespace {namespace}', *named])})", MAX_SLACK_CHARS)
    # Slack reads mentions and links between angle brackets, and nothing at all in plain text.
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": said, "emoji": False}},
        {"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Open in attestream>"}},
    ]
    return encode({"text": f"{escape_markup(said, quote=False)} {link}", "mrkdwn": False, "blocks": blocks})
