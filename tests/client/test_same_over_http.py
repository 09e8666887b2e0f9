"""Tests of delivery over NATS, run again with a gateway as the only address."""

from contextlib import closing

import pytest

from tests.client import test_delivery, test_processes
from tests.client.relay import Relay

SAME = {
    test_delivery: """
        test_reads_see_what_was_just_recorded_as_it_was_then
        test_a_refusal_is_logged_once_counted_and_holds_nothing_up
        test_a_chain_that_waits_for_its_start_holds_up_no_other_and_keeps_its_order
        test_a_strict_call_that_could_not_begin_is_not_left_attempted
        test_threads_that_record_through_outages_lose_and_reorder_nothing
        test_events_whose_answer_never_came_are_spooled_and_stored_once
        test_a_cancel_over_http_reaches_a_quiet_task_and_its_child
        test_a_cancel_made_while_disconnected_arrives_at_owned_and_attached_runs
    """,
    test_processes: """
        test_a_script_that_exits_at_once_loses_nothing_and_needs_no_spool
        test_a_forked_child_records_hears_a_cancel_and_leaves_the_ending_to_its_parent
    """,
}
globals().update({name: getattr(module, name) for module, names in SAME.items() for name in names.split()})


@pytest.fixture
def relay(stack):
    with closing(Relay(stack.http_url)) as running:
        yield running


@pytest.fixture
def connect(connect, relay):
    return lambda **options: connect(**options | {"url": relay.url, "nats_url": None})


@pytest.fixture
def script(script, relay):
    return lambda code, _=None, **variables: script(code, "", ATTESTREAM_URL=relay.url, **variables)
