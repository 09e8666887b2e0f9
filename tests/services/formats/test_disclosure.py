"""Evidence for one run of a trace holds the content of no other."""

from tests.support.spans import agent, chat, log_record, logs_request, request, run_id

WORDS = ("aardvark", "bandicoot", "capybara", "dormouse", "echidna")


def test_evidence_holds_a_runs_own_spans_and_log_records_and_no_others(stack, api):
    def send(signal, body):
        stack.http.post(
            f"/v1/{signal}", json=body, headers={"Attestream-Namespace": api.namespace}
        ).raise_for_status()

    def disclosed(run, **options):
        response = api.get(f"/runs/{run_id(run)}/evidence", after="latest", attachments="true", **options)
        return [word for word in WORDS if word in response.raise_for_status().text]

    said = {2: "bandicoot", 4: "echidna"}
    send("logs", logs_request(*(log_record(n, "gen_ai.user.message", {"content": said[n]}) for n in said)))
    send("traces", request(agent(1, attributes={"input.value": "aardvark"}), chat(2, 1)))
    assert disclosed(1) == ["aardvark", "bandicoot"]  # nothing says yet whose the other record is

    large = {"output.value": "and so on " * 7000 + "dormouse"}
    send("traces", request(agent(3, 1, "helper", {"input.value": "capybara"}), chat(4, 3, attributes=large)))
    assert disclosed(1) == ["aardvark", "bandicoot"]
    assert disclosed(3) == ["capybara", "dormouse", "echidna"]
    assert disclosed(1, tree="true") == list(WORDS)
