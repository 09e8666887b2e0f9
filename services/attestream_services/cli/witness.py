"""`attestream witness`: who cosigns the ledger's checkpoints."""

from datetime import UTC, datetime
from pathlib import Path

from cyclopts import App

from attestream_contracts.api.queries import GetCheckpoint, GetCosigned, GetWitnesses
from attestream_contracts.proof.checkpoint import Invalid, saved_text, stated_in
from attestream_contracts.proof.policy import Policy, read_policy
from attestream_contracts.proof.witnessing import NewPolicy
from attestream_contracts.times import format_time
from attestream_services.cli.common import DEFAULTS, Common, as_usage
from attestream_services.cli.files import Input, Output, print_document, read_input, write_output
from attestream_services.cli.printing import EXIT_REFUSED, Table, complain, short_time
from attestream_services.ops.session import Session

WAIT_S = 15

witness = App(name="witness")


def policy_in(path: Path) -> Policy:
    with as_usage(Invalid, f"cannot use the policy {path}: "):
        return read_policy(saved_text(read_input(path)))


@witness.command(name="set")
async def set_witnesses(file: Input, /, *, common: Common = DEFAULTS) -> int:
    """Have the notary send its checkpoints to the witnesses of a policy file, and say what each needs.

    Args:
        file: It replaces the last one. With `origin` lines, it holds only for their namespaces.
    """
    policy = NewPolicy(str(policy_in(file)))
    async with common.connect(broker_for="witness set") as session:
        await session.tell_notary("witnesses", policy, NewPolicy)
        return await _try_each(session, common)


@witness.command(name="list")
async def list_witnesses(*, common: Common = DEFAULTS) -> int:
    """Ask each witness and monitor of the namespace for a cosignature. Exits 1 if one gives none."""
    return await common.run(_try_each, common)


async def _try_each(session: Session, common: Common) -> int:
    await session.read(GetCosigned(since=format_time(datetime.now(UTC)), wait=WAIT_S))
    found = await session.read(GetWitnesses())
    rows = (
        (each.name, "monitor" if each.monitor else "witness", each.size, short_time(each.time), each.url)
        for each in found.witnesses
    )
    empty = f"Nobody witnesses {found.origin}. See `attestream monitor` and `attestream witness set`."
    problems = [f"{each.name}: {each.problem}." for each in found.witnesses if each.problem]
    common.show(found, Table(("NAME", "KIND", "LINES", "COSIGNED (UTC)", "URL"), rows, empty), *problems)
    return EXIT_REFUSED if problems else 0


@witness.command(name="policy")
async def print_policy(*, output: Output = None, common: Common = DEFAULTS) -> None:
    """Print a policy file for the namespace. An auditor checks each key in it with its owner."""
    found = await common.read(GetWitnesses())
    _hand_over(common, found.policy, found, output)


@witness.command
async def checkpoint(*, output: Output = None, common: Common = DEFAULTS) -> int:
    """Print a checkpoint that covers every write so far, with its cosignatures. Exits 1 if it lacks one."""
    async with common.connect() as session:
        size = stated_in((await session.read(GetCheckpoint())).checkpoint).size
        found = await session.read(GetCosigned(size=size, wait=WAIT_S))
    if found.checkpoint:
        _hand_over(common, found.checkpoint, found, output)
    if found.problem:
        complain(found.problem)
    return EXIT_REFUSED if found.problem else 0


def _hand_over(common: Common, text: str, answer: object, output: Path | None) -> None:
    if output:
        write_output(output, text.encode())
    if output or common.json:
        common.show(answer, f"Wrote {output}.")
    else:
        print_document(text)
