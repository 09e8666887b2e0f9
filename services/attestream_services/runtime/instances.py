"""Asking every instance of some services, whose number nobody knows."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

import msgspec
from nats.aio.msg import Msg

from attestream.transport.link import Link
from attestream_contracts.log.subjects import admin_subject

FIRST_ANSWERS_S = 3.0
"""How long a first instance of each service is waited for."""

AnswerT = TypeVar("AnswerT")


async def ask_every_instance(
    link: Link, services: Iterable[str], action: str, shape: type[AnswerT], further_s: float
) -> dict[str, list[AnswerT | None]]:
    """By service, all that comes until `further_s` after each has answered once.

    None stands for a refusal, or for the broker's word that nobody listens.
    """
    answers: dict[str, list[AnswerT | None]] = {name: [] for name in services}
    all_heard = asyncio.Event()

    async def take(message: Msg) -> None:
        answer = None
        with suppress(msgspec.DecodeError):
            answer = msgspec.json.decode(message.data, type=shape)
        answers[message.subject.rpartition(".")[2]].append(answer)
        if all(answers.values()):
            all_heard.set()

    inbox = link.connection.new_inbox()
    subscription = await link.connection.subscribe(f"{inbox}.*", cb=take)
    try:
        for name in answers:
            await link.publish(admin_subject(name, action), b"", reply=f"{inbox}.{name}")
        with suppress(TimeoutError):
            await asyncio.wait_for(all_heard.wait(), FIRST_ANSWERS_S)
        await asyncio.sleep(further_s)
    finally:
        await subscription.unsubscribe()
    return answers
