import sys

from attestream import ApprovalRejected, Ledger

ledger = Ledger()


@ledger.tool(mutates=True)
def refund(order: str, amount: int) -> str:
    print(f"refunded {amount} on {order}")
    return "done"


if len(sys.argv) > 1:
    run = ledger.resume(sys.argv[1])
    arguments = run.approvals[-1].input
else:
    run = ledger.run("The parcel never came", role="support", approve_tools=["refund"])
    arguments = {"order": "A1", "amount": 40}

with run:
    try:
        refund(**arguments)  # waits here for a person
        run.finish("Refunded.")
    except ApprovalRejected as rejection:
        print(rejection)
