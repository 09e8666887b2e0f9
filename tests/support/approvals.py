"""The events of a refund that needs a person."""

from tests.support.history import event, started, step

ARGUMENTS = {"order": "A1", "amount": 40}


def guarded(run="r", **data):
    return started(run, tools={"approve": ["refund"]}, **data)


def requested(run="r", id="a", input=ARGUMENTS, **data):
    return event(
        "run.approval_requested", f"run/{run}", {"approval_id": id, "tool": "refund", "input": input} | data
    )


def decided(run="r", id="a", decision="approve", **data):
    return event(
        "run.approval_decided", f"run/{run}", {"approval_id": id, "decision": decision, "by": "ada"} | data
    )


def refunded(run="r", approval="a", input=ARGUMENTS, name="refund", **data):
    return step(run, name, **{"kind": "tool", "approval": approval, "input": input} | data)


def cheats(run="r", private=()):
    """By fault: the events after a run's start."""
    asked = requested(run) | {"private": list(private)}
    return {
        "no_approval": [refunded(run, None)],
        "rejected": [asked, decided(run, decision="reject"), refunded(run)],
        "other_arguments": [asked, decided(run), refunded(run, input=ARGUMENTS | {"amount": 4000})],
        "used_twice": [asked, decided(run), refunded(run), refunded(run)],
    }
