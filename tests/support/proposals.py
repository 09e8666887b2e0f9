"""A valid proposal that inserts one item."""

from tests.support.history import event


def proposed(namespace, proposal_id, question="How large?", chain="k", sighting=None, **fields):
    item = {
        "id": "max-payload",
        "namespace": namespace,
        "claim": "A message holds 1 MiB.",
        "evidence": [sighting or {"source": "manual"}],
        "authoredBy": {"kind": "agent", "id": "reader"},
    } | fields
    output = {
        "items": [item],
        "citations": [{"url": "https://example.com/manual", "quote": "1 MiB"}],
        "proposedWrites": [{"kind": "insert", "namespace": namespace, "item": item}],
    }
    data = {"proposal_id": proposal_id, "task": {"question": question}, "output": output}
    return event("knowledge.proposed", f"knowledge/{chain}", data)
