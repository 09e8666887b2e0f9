"""What producers send. It imports nothing of the product, since it also runs on the first release's SDK."""

import itertools

LARGE_BYTES = 700_000
"""More than a message: it travels as an upload, and is stored in two chunks."""


def event(type, subject, **data):
    return {"type": type, "subject": subject, "data": data}


def of_run(run, happened, **data):
    return event(f"run.{happened}", f"run/{run}", **data)


def step(run, output, *, private=False):
    return of_run(run, "step", name="work", output=output) | {"private": ["output"] * private}


def large(word):
    return f"{word} " * (LARGE_BYTES // (len(word) + 1))


def _on_shared_chains(run):
    change = {"axis_name": "risk_tolerance", "new_value": run, "reason": "Three releases went well."}
    yield event("profile.axis_changed", "profile/shared", **change)
    yield event("tracking.opened", "tracking/inbox", item_id=run, text="Sam pays the invoice")
    yield event("tracking.observed", "tracking/inbox", obs_id=run, sender="Sam", text="Paid", about=[run])
    yield event("tracking.resolved", "tracking/inbox", item_id=run, evidence={"obs_id": run})
    item = {"id": run, "namespace": "default", "claim": "It holds.", "evidence": [{"source": "docs"}]}
    item["authoredBy"] = {"kind": "agent", "id": "leo"}
    output = {
        "items": [item],
        "citations": [{"url": "https://example.com", "quote": "So it is."}],
        "proposedWrites": [{"kind": "insert", "namespace": "default", "item": item}],
    }
    yield event("knowledge.proposed", "knowledge/kb", proposal_id=run, output=output)


def story(name, rng):
    """Events for ever: trees of runs, attachments, and chains that all producers write to at once."""
    parent = None
    for number in itertools.count():
        run, is_marked = f"{name}-{number}", number % 4 == 0
        export = {"export": {"folder": "f"}} if is_marked else {}
        yield of_run(run, "started", profile="shared", parent=parent, **export)
        yield step(run, f"private {run}", private=is_marked)
        if number % 100 == 1:
            yield step(run, large("large"))
        for _ in range(rng.randint(5, 800 if number > 3 else 20)):
            yield step(run, rng.randrange(10**6))
            if rng.random() < 0.05:
                yield event("x.tick", "run/shared")
        yield from _on_shared_chains(run)
        yield of_run(run, "stopped", reason=rng.choice(["completed", "error"]), summary=run)
        parent = rng.choice([None, {"run": run}, {"run": run, "relation": "spawned"}])


def customers_story(run, secret, *, is_large):
    """A run and its child, with the secret in every kind of place where content is kept."""
    child, export = f"{run}-child", {"folder": "customers"}
    return [
        of_run(run, "started", input=f"about {secret}", labels={"customer": run}, export=export),
        step(run, large(secret) if is_large else f"said {secret}"),
        step(run, f"private {secret}", private=True),
        of_run(child, "started", task=secret, parent={"run": run, "relation": "spawned"}, export=export),
        step(child, f"heard {secret}"),
        of_run(child, "stopped", reason="error", summary=secret),
        of_run(run, "stopped", reason="completed", summary=secret),
    ]
