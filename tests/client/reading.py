"""What the SDK's tests look at."""

import json

PROCESS_TIMEOUT_S = 60


def outcome(ledger, run):
    record = ledger.get_run(run if isinstance(run, str) else run.id)
    return record.stop_reason, record.completion_claim


def only_run(ledger):
    [run] = ledger.runs()
    return run


def statuses(ledger, run):
    return [(step["name"], step["status"]) for step in ledger.steps(run.id)]


def entries(api, run_id):
    """A run's stored entries, asked of the ledger itself, so that nobody sends the spool first."""
    response = api.get(f"/chains/run/{run_id}", content=True)
    return [json.loads(line) for line in response.content.splitlines()] if response.status_code == 200 else []


def story(api, run_id):
    """Each step's name and the stop's reason, in stored order."""
    told = {"run.step": "name", "run.stopped": "reason", "run.gap": "count"}
    return [each["data"][told[each["type"]]] for each in entries(api, run_id) if each["type"] in told]


def ended(process, code=0):
    """Wait for a script, and give what it printed and what it logged."""
    out, err = process.communicate(timeout=PROCESS_TIMEOUT_S)
    assert process.returncode == code, err
    return out, err


def ready(process):
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process
