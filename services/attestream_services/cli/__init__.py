"""The `attestream` command. A command's module is imported only when it is run."""

import io
import logging
import os
import signal
import sys
from importlib.metadata import version

from cyclopts import App, CycloptsError, CycloptsPanel, Group, Parameter

from attestream.transport.broker import without_secrets
from attestream.transport.settings import InvalidSetting
from attestream_contracts.errors import OUTAGES, Refused
from attestream_services.cli.common import UsageError
from attestream_services.cli.printing import EXIT_REFUSED, EXIT_UNREACHABLE, EXIT_USAGE, complain
from attestream_services.runtime.startup import CannotStart

START = Group.create_ordered("Start here")
RECORD = Group.create_ordered("Record, import and export")
READ = Group.create_ordered("Read")
COMPARE = Group.create_ordered("Compare and replay")
DECIDE = Group.create_ordered("Approve and annotate")
CHAINS = Group.create_ordered("Profiles, tracking and knowledge")
AUDIT = Group.create_ordered("Audit")
ERASE = Group.create_ordered("Erase and hold")
OPERATE = Group.create_ordered("Operate")
RECOVER = Group.create_ordered("Back up and recover")

# The list of commands has summaries of its own, so that it imports no command.
COMMANDS = {
    "up": (START, "services:up", "Start a local broker and every service, on loopback."),
    "emit": (START, "recording:emit", "Append events from a file or standard input."),
    "runs": (START, "runs:runs", "List runs, newest first."),
    "view": (START, "view:view", "Show one run."),
    "lineage": (START, "view:lineage", "Draw the tree that a run belongs to."),
    "verify": (START, "proof:verify", "Check an evidence file, offline."),
    "exec": (RECORD, "recording:execute", "Record a process as a run."),
    "step": (RECORD, "recording:step", "Record a step from a shell script."),
    "continue": (RECORD, "recording:continue_run", "Start a continuation of a stopped run."),
    "cancel": (RECORD, "recording:cancel", "Ask a run to stop, or close a lost one."),
    "import": (RECORD, "importing:import_files", "Read other tools' files into the ledger."),
    "discover": (RECORD, "discover:discover", "Find Amplifier's captures on disk."),
    "export": (RECORD, "export:export", "Write history out for other tools."),
    "conversation": (READ, "conversation:conversation", "Show what was said in a conversation."),
    "trace": (READ, "view:trace", "Print a run's .trace.md."),
    "tail": (READ, "runs:tail", "Watch entries as they are stored."),
    "stats": (READ, "stats:stats", "Tally outcomes, tokens and durations."),
    "roles": (READ, "stats:roles", "List the roles seen."),
    "models": (READ, "stats:models", "List the models seen."),
    "digest": (READ, "runs:digest", "Sum up each day or week of runs or tracked items."),
    "mcp": (READ, "mcp:mcp", "Serve the ledger to a model, over MCP."),
    "diff": (COMPARE, "diff:diff", "Compare two runs."),
    "replay": (COMPARE, "replay:replay", "Play a run's or a namespace's history back."),
    "approvals": (DECIDE, "approvals:approvals", "List the calls that wait for a person."),
    "approve": (DECIDE, "approvals:approve", "Let a call run once, with the arguments shown."),
    "reject": (DECIDE, "approvals:reject", "Keep a call from running."),
    "annotate": (DECIDE, "annotate:annotate", "Add a note, a score or labels to a run."),
    "history": (CHAINS, "history:history", "Read and record a profile's history."),
    "profile": (CHAINS, "profile:app", "Show a profile, or record how a file differs from it."),
    "tracking": (CHAINS, "tracking:tracking", "Track items that only evidence can resolve."),
    "knowledge": (CHAINS, "knowledge:knowledge", "Review, apply or reject research proposals."),
    "evidence": (AUDIT, "proof:evidence", "Write one run's proof to a file."),
    "chain": (AUDIT, "audit:chain", "Audit the ledger."),
    "checkpoint": (AUDIT, "proof:checkpoint", "Print the newest signed checkpoint."),
    "witness": (AUDIT, "witness:witness", "Have checkpoints cosigned by others."),
    "monitor": (AUDIT, "monitor:monitor", "Follow a log, check its claims, and cosign what holds."),
    "keys": (AUDIT, "proof:keys", "Print the verifier keys, or rotate the signing key."),
    "epoch": (AUDIT, "proof:epoch", "Have the notary sign again after a loss of history."),
    "erase": (ERASE, "erase:erase", "Erase attachments, and record that."),
    "hold": (ERASE, "hold:hold", "Keep runs from being erased, by request or by age."),
    "doctor": (OPERATE, "doctor:doctor", "Check the home, the broker and the services."),
    "serve": (OPERATE, "services:serve", "Run services against any broker."),
    "broker": (OPERATE, "broker:app", "Write a NATS cluster's configuration, and set its streams up."),
    "namespace": (OPERATE, "namespace:namespace", "Read and change a namespace's settings."),
    "token": (OPERATE, "token:token", "Make, list and revoke access tokens."),
    "webhook": (OPERATE, "webhook:webhook", "Have others told of lost, failed, flagged or costly runs."),
    "rebuild": (RECOVER, "services:rebuild", "Fold projections again from the log."),
    "backup": (RECOVER, "backup:backup", "Write one archive from a running ledger."),
    "restore": (RECOVER, "backup:restore", "Bring an archive into an empty home or broker."),
}

app = App(
    name="attestream",
    help="A flight recorder for AI agents. `attestream COMMAND --help` explains a command.",
    version=lambda: version("attestream"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    error_formatter=lambda error: CycloptsPanel(without_secrets(str(error))),
)
for order, (name, (panel, target, summary)) in enumerate(COMMANDS.items()):
    app.command(f"{__name__}.{target}", name=name, help=summary, group=panel, sort_key=order)
app["--help"].group = app["--version"].group = Group.create_ordered("Options")


def main() -> None:
    logging.basicConfig(format="attestream: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal's encoding has every character
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    # A command's own help is its whole docstring. A group of commands has none, and keeps its summary.
    named = next((app[word] for word in arguments if word in COMMANDS), None)
    if named is not None and all(name.startswith("-") for name in named):
        named.help = None
    try:
        return app(arguments, exit_on_error=False) or 0
    except CycloptsError:
        return EXIT_USAGE
    except UsageError as error:
        complain(str(error))
        return EXIT_USAGE
    except UnicodeEncodeError:  # Python keeps the bytes that it cannot decode as surrogates
        complain("an argument is not valid UTF-8")
        return EXIT_USAGE
    except InvalidSetting as error:
        complain(str(error))
        return EXIT_USAGE
    except Refused as refusal:
        complain(f"{refusal.message} [{refusal.code}]")
        return EXIT_UNREACHABLE if refusal.code in OUTAGES else EXIT_REFUSED
    except CannotStart as error:
        complain(*str(error).split("\n"))
        return EXIT_REFUSED
