"""Events of the tracking chain `inbox` and the knowledge chain `kb`, and researchers' outputs."""

from tests.support.history import event


def observed(obs_id, text="Oke!", sender="Sam", **data):
    return event(
        "tracking.observed", "tracking/inbox", {"obs_id": obs_id, "sender": sender, "text": text, **data}
    )


def opened(item_id, text="Sam pays the invoice", **data):
    return event("tracking.opened", "tracking/inbox", {"item_id": item_id, "text": text, **data})


def resolved(item_id, obs_id, evidence=None, **data):
    claimed = {"obs_id": obs_id, **(evidence or {})}
    return event("tracking.resolved", "tracking/inbox", {"item_id": item_id, "evidence": claimed, **data})


def reopened(item_id, **data):
    return event("tracking.reopened", "tracking/inbox", {"item_id": item_id, **data})


def proposed(proposal_id, output, **data):
    return event("knowledge.proposed", "knowledge/kb", {"proposal_id": proposal_id, "output": output, **data})


def decided(proposal_id, decision="apply", **data):
    return event(
        "knowledge.decided", "knowledge/kb", {"proposal_id": proposal_id, "decision": decision, **data}
    )


def item(item_id, namespace="default", **fields):
    return {
        "id": item_id,
        "namespace": namespace,
        "claim": f"Claim {item_id} holds.",
        "evidence": [{"source": "docs", "capturedAt": 1500}],
        "confidence": 0.9,
        "authoredBy": {"kind": "agent", "id": "leo"},
    } | fields


def insert(item_id, namespace="default", **fields):
    return {"kind": "insert", "namespace": namespace, "item": item(item_id, namespace, **fields)}


def supersede(previous, item_id, namespace="default"):
    return insert(item_id, namespace) | {"kind": "supersede", "previousId": previous}


def retract(item_id, namespace="default"):
    return {"kind": "retract", "namespace": namespace, "itemId": item_id, "reason": "The source withdrew it."}


def output(*writes, items=1, citations=1, sources=1, gaps=0, namespace="default"):
    evidence = ([{"source": f"s{number % sources}", "capturedAt": 1500}] for number in range(items))
    return {
        "items": [item(f"i{number}", namespace, evidence=each) for number, each in enumerate(evidence)],
        "citations": [{"url": "https://example.com", "quote": "So it is."}] * citations,
        "proposedWrites": list(writes),
        "gaps": ["unknown"] * gaps,
    }


WINDOW = {"recencyWindow": {"since": 1000, "until": 2000}}
"""Holds three of the five pieces of evidence of example A, two of them on its bounds."""


def examples(namespace="default"):
    """The worked examples A to E."""
    first = output(items=4, citations=3, sources=2, gaps=1, namespace=namespace)
    for each, time in zip(first["items"], (1000, 2000, 999, 1500), strict=True):
        each["evidence"][0]["capturedAt"] = time
    first["items"][0]["evidence"].append({"source": "s0", "capturedAt": 2001})
    return {
        "A": first,
        "B": output(items=3, citations=2, sources=3, namespace=namespace),
        "C": {},
        "D": output(items=10, citations=7, sources=4, gaps=12, namespace=namespace),
        "E": output(insert("x", "other"), items=2, citations=5, gaps=1, namespace=namespace),
    }


EVERY_TYPE = [
    opened("invoice", origin="m1"),
    observed("m2", reply_to="m1"),
    resolved("invoice", "m2"),
    reopened("invoice", reason="It bounced."),
    proposed(
        "p1", output(insert("a"), supersede("a", "b"), retract("b")), run="r1", task={"question": "Why?"}
    ),
    decided("p1", "reject", by="operator"),
]
