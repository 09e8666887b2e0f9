"""Runs read as conversations."""

import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from attestream_contracts.api.queries import GetConversation, ListMessages
from attestream_contracts.errors import Refused
from attestream_projections.runs.lineage import LineageProjection
from attestream_services.projector import conversations
from tests.projections.folding import finish, folded
from tests.support.history import History, spawned_by, started, step, stopped
from tests.support.spans import ERROR, agent, chat, events, pairs, run_id, span

IN_C = {"conversation": "c"}
RULE = {"role": "system", "content": "Be brief."}


def user(text):
    return {"role": "user", "content": text}


def reply(text=None, **calls):
    asked = [
        {"id": id, "function": {"name": "sky", "arguments": json.dumps({"city": city})}}
        for id, city in calls.items()
    ]
    return {"role": "assistant", "content": text, "tool_calls": asked}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def calls(run, *history, tools=True):
    """A model step for each reply of a history, which is sent whole each time, and a step for each tool."""
    for place, message in enumerate(history):
        if message["role"] == "assistant":
            yield step(run, kind="model", model="m", input=history[:place], output=message)
        elif message["role"] == "tool" and tools:
            yield step(run, "sky", kind="tool", output=message["content"])


@contextmanager
def reading(*sent):
    """Gives every page's messages, from a store that answers without a broker."""
    with folded(LineageProjection, History(*sent).commits) as store:

        async def answer(namespace, query):
            return store.answer(namespace, query)

        async def wait_for(_):
            pass

        feed = SimpleNamespace(answer=answer, wait_for=wait_for, reading=nullcontext)

        def read(query):
            messages = []
            while True:
                page = finish(conversations.read_messages(store, feed, None, "default", query))
                assert len(page.messages) <= query.limit
                messages += page.messages
                if page.next is None:
                    return messages
                query = replace(query, cursor=page.next)

        yield read


def told(*sent, run=None):
    with reading(*sent) as read:
        messages = read(ListMessages(run=run) if run else GetConversation(conversation="c"))
    return [f"{it.role}: {it.text}{''.join(f'<{call.name}>' for call in it.tool_calls)}" for it in messages]


WEATHER = [
    RULE,
    user("Rain?"),
    reply(c1="Bergen", c2="Bodø"),
    result("c1", "wet"),
    result("c2", "wet"),
    reply("Yes."),
]
TOLD = [
    "system: Be brief.",
    "user: Rain?",
    "assistant: <sky><sky>",
    "tool: wet",
    "tool: wet",
    "assistant: Yes.",
]


@pytest.mark.parametrize("tools", [True, False])
def test_each_message_is_told_once_whether_or_not_tools_have_steps(tools):
    run = [started("r", input="Rain?"), *calls("r", *WEATHER, tools=tools), stopped("r", result="Yes.")]
    assert told(*run, run="r") == TOLD
    with reading(*run) as read:
        _, _, asking, first, second, _ = read(ListMessages(run="r"))
    assert [call.arguments for call in asking.tool_calls] == [{"city": "Bergen"}, {"city": "Bodø"}]
    assert [(each.name, each.tool_call_id) for each in (first, second)] == [("sky", "c1"), ("sky", "c2")]


def test_a_run_that_records_no_messages_has_its_prompt_its_tools_and_its_answer():
    assert told(
        started("r", input={"question": "Rain?"}),
        step("r", "plan", output="a note"),
        step("r", "radar", kind="tool", status="skipped"),
        step("r", "sky", kind="tool", status="failed", error={"type": "OSError", "message": "no signal"}),
        stopped("r", summary="Cannot say."),
        run="r",
    ) == ["user: Rain?", "assistant: <sky>", "tool: no signal", "assistant: Cannot say."]


def test_an_error_is_no_answer():
    crash = stopped("r", "error", summary="Boom", result={"error": {"message": "Boom"}})
    assert told(started("r", input="Rain?"), crash, run="r") == ["user: Rain?"]


def test_history_that_was_trimmed_or_reworded_is_not_told_again():
    shortened = [RULE, user("(summary)"), WEATHER[2], result("c1", "(omitted)"), result("c2", "{'x': 1}")]
    last = step("r", kind="model", input=shortened, output="Yes.")
    assert told(started("r"), *calls("r", *WEATHER[:-1]), last, run="r") == TOLD


def test_a_retry_repeats_nothing_and_the_same_words_said_again_are_told_again():
    history = [user("yes"), reply("Sure?"), user("yes"), reply("Sure?")]
    failed = step("r", kind="model", status="failed", input=history[:1])
    only_the_new = step("r", kind="model", input="yes", output="Done.")
    assert told(started("r"), failed, *calls("r", *history), only_the_new, run="r") == [
        *["user: yes", "assistant: Sure?"] * 2,
        *["user: yes", "assistant: Done."],
    ]


def test_a_resumed_run_begins_with_the_reply_that_asked_for_its_tools():
    steps = list(calls("paused", *WEATHER[:3])), list(calls("resumed", *WEATHER))[1:]
    sent = [started("paused", input="Rain?", labels=IN_C), *steps[0], stopped("paused", "awaiting_input")]
    sent += [started("resumed", parent={"run": "paused"}), *steps[1]]
    assert told(*sent) == told(*sent, run="resumed") == TOLD


def test_a_conversation_joins_its_runs_without_their_sub_agents():
    later = [*WEATHER, user("Snow?")]
    assert told(
        *(started("1", labels=IN_C), *calls("1", *WEATHER)),
        *(started("sub", input="Aside", parent=spawned_by("1")), stopped("sub", result="Aside")),
        started("other", input="Hail?", labels={"conversation": "d"}),
        started("request", input="Snow?", labels=IN_C),
        *(started("2", parent=spawned_by("request")), step("2", kind="model", input=later, output="No.")),
        stopped("request", result="No, says the forecast."),
    ) == [*TOLD, "user: Snow?", "assistant: No.", "assistant: No, says the forecast."]


def test_an_agent_that_was_handed_the_user_is_part_of_the_conversation():
    handing = [user("Rain?"), reply(c0="desk"), result("c0", "over to you")]
    assert told(
        *(started("desk", input="Rain?", labels=IN_C), *calls("desk", *handing[:2])),
        started("expert", input="Rain?", parent=spawned_by("desk")),
        *list(calls("expert", RULE, *handing, *WEATHER[2:]))[2:],
        *(stopped(run, result="Yes.") for run in ("expert", "desk")),
    ) == ["user: Rain?", "assistant: <sky>", "system: Be brief.", "tool: over to you", *TOLD[2:]]


def test_spans_give_the_same_messages():
    def call(number, upto):
        said = {"gen_ai.input.messages": WEATHER[:upto], "gen_ai.output.messages": [WEATHER[upto]]}
        return chat(number, 1, attributes={name: json.dumps(value) for name, value in said.items()})

    used = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "sky", "gen_ai.tool.call.id": "c2"}
    raised = [{"name": "exception", "attributes": pairs({"exception.message": "wet"})}]
    spans = [
        call(4, 5),
        span(3, 1, used, status=ERROR, events=raised),
        call(2, 2),
        agent(1, attributes={"session.id": "c"}),
    ]
    assert told(*events(*spans)) == TOLD
    with reading(*events(*spans)) as read:
        results = [each for each in read(ListMessages(run=run_id(1))) if each.role == "tool"]
    assert [(each.tool_call_id, each.failed, each.step) for each in results] == [
        ("c2", True, 2),
        ("c1", False, 3),
    ]


def test_pages_of_any_size_give_the_same_messages(monkeypatch):
    history = [RULE]
    for n in range(40):
        history += user("again"), reply(**{f"c{n}": "Bergen"}), result(f"c{n}", "wet"), reply(f"Yes {n}.")
    steps = list(calls("1", *history))
    second = [each | {"subject": "run/2"} for each in steps[90:]]
    with reading(started("1", labels=IN_C), *steps[:90], started("2", labels=IN_C), *second) as read:
        whole = read(GetConversation(conversation="c", limit=1000))
        assert [each.text for each in whole] == [each["content"] or "" for each in history]
        assert read(GetConversation(conversation="c", limit=37)) == whole
        monkeypatch.setattr(conversations, "BATCH_STEPS", 5)
        monkeypatch.setattr(conversations, "MAX_PAGE_BATCHES", 2)
        assert read(GetConversation(conversation="c", limit=4)) == whole


@pytest.mark.parametrize(
    ("query", "code"),
    [
        (ListMessages(run="none"), "not_found"),
        (GetConversation(conversation="none"), "not_found"),
        (ListMessages(run="r", cursor="W10"), "invalid_request"),
        (ListMessages(run="r", producer="another"), "forbidden"),
        (GetConversation(conversation="c", producer="another"), "not_found"),
    ],
)
def test_what_cannot_be_read_is_refused(query, code):
    with reading(started("r", input="Rain?", labels=IN_C)) as read, pytest.raises(Refused) as caught:
        read(query)
    assert caught.value.code == code


def test_the_routes_and_the_command_show_private_and_large_fields(api, cli):
    long = "drizzle " * 200_000
    api.record(
        started("r", input="Rain?\x1b[2J", labels={"conversation": "a/b c"}) | {"private": ["input"]},
        step("r", "sky", kind="tool", input={"city": "Bergen"}, output=long),
        stopped("r", result="Yes."),
    )
    page = api.read("/conversations/a%2Fb%20c")
    assert [each["text"] for each in page["messages"]] == ["Rain?\x1b[2J", "", long, "Yes."]
    assert api.read("/runs/r/messages") == page
    assert cli("conversation", "a/b c", "--json").json() == page
    shown = cli("conversation", "r", "--run").out
    assert '  calls sky {"city":"Bergen"}\n' in shown
    assert shown.endswith("assistant\n    Yes.\n")
    assert "\x1b" not in shown
