"""The events of holds."""

from tests.support.history import event


def placed(hold="h", **data):
    return event("hold.placed", f"hold/{hold}", {"reason": "Case 114"} | data)


def released(hold="h", **data):
    return event("hold.released", f"hold/{hold}", {"reason": "Settled"} | data)
