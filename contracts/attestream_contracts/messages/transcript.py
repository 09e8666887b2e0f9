"""Calls to models and tools as one conversation, in which nothing is said twice.

An agent sends a model its whole history with each call, and may trim or reword it on the way. So a request is
read from the last reply in it that has been shown: what stands before that is history, whatever it says now.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from attestream_contracts.messages.message import Message, ToolCall

MAX_REPLIES, MAX_OTHERS = 96, 32
"""How many marks are remembered. They travel in a page's cursor."""
MAX_STALE_CALLS = 8
"""Calls of earlier replies whose results are still awaited."""
_NEVER = -1

_canonical = msgspec.json.Encoder(order="sorted").encode


class ModelCall(NamedTuple):
    sent: Sequence[Message]
    reply: Sequence[Message]


class ToolUse(NamedTuple):
    call: ToolCall
    result: Message | None


class _Awaited(msgspec.Struct, frozen=True, array_like=True):
    name: str
    id: str | None
    arguments: int


def _mark(*parts: Any) -> int:
    return crc32(_canonical(parts))


def _marks(message: Message) -> list[int]:
    """A message is known by any of these, since no two copies of it need have all the same fields."""
    marks = (
        [_mark(message.role, message.text.strip(), message.media)] if message.text or message.media else []
    )
    for call in message.tool_calls:
        marks += [_mark(call.name, call.arguments or None), *([_mark(call.id)] if call.id else [])]
    return [*marks, _mark("result", message.tool_call_id)] if message.tool_call_id else marks


class Transcript(msgspec.Struct, array_like=True):
    """What must be remembered of the messages so far. Each method gives those that are new."""

    count: int = 0
    is_answered: bool = False
    """The last message is the assistant's, and calls no tool."""
    last_prompt: int = _NEVER
    replies: dict[int, int] = {}
    prompts: dict[int, int] = {}
    tools: dict[int, int] = {}
    """By mark, the number of the message that last had it. Apart, so that no kind crowds out another."""
    awaited: list[_Awaited] = []

    def prompt(self, messages: Sequence[Message]) -> Iterator[Message]:
        """What a run or a model was given."""
        seen = [self._last_shown(each) if each.role == "assistant" else _NEVER for each in messages]
        start = max((place for place, number in enumerate(seen) if number != _NEVER), default=-1)
        since = seen[start] if start >= 0 else _NEVER
        # The same words, once they have been answered, are a new question.
        asked_again = len(messages) - 1 if self.is_answered else None
        for place, message in enumerate(messages):
            if message.role == "system":
                if self._last_shown(message) == _NEVER:
                    yield self._show(message)
            elif place <= start:
                continue
            elif message.role == "tool":
                yield from self._result_in_history(message, since)
            elif message.role == "assistant":
                since = self.count
                yield from self.reply([message])
            elif place == asked_again or self._last_shown(message) <= since:
                yield self._show(message)

    def reply(self, messages: Sequence[Message]) -> Iterator[Message]:
        if any(message.role != "assistant" for message in messages):  # a whole history, with the reply in it
            yield from self.prompt(messages)
            return
        for message in messages:
            if self.is_answered and not message.tool_calls and self._last_shown(message) == self.count - 1:
                continue  # a step around the call has recorded its answer too
            if message.tool_calls:
                self.awaited = self.awaited[-MAX_STALE_CALLS:]
                self.awaited += (_Awaited(it.name, it.id, _mark(it.arguments)) for it in message.tool_calls)
            yield self._show(message)

    def ending(self, answer: Message) -> Iterator[Message]:
        """A run's result, unless the model has said just that."""
        if self._last_shown(answer) <= self.last_prompt:
            yield self._show(answer)

    def tool(self, use: ToolUse) -> Iterator[Message]:
        call, result = use
        asked = self._asked(call)
        if asked is None:  # the program called it, or the model's reply was not recorded
            self.awaited = self.awaited[-MAX_REPLIES:]
            self.awaited.append(asked := _Awaited(call.name, call.id, _mark(call.arguments)))
            yield self._show(Message("assistant", "", tool_calls=(call,)), self.tools)
        if result:
            yield self._answer(asked, result)

    def _asked(self, call: ToolCall) -> _Awaited | None:
        named = [each for each in self.awaited if each.name == call.name]
        arguments = _mark(call.arguments)
        by_id = (each for each in reversed(self.awaited) if call.id and each.id == call.id)
        alike = (each for each in named if each.arguments == arguments)
        return next(by_id, None) or next(alike, None) or next(iter(named), None)

    def _result_in_history(self, result: Message, since: int) -> Iterator[Message]:
        call_id = result.tool_call_id
        asked = next((each for each in reversed(self.awaited) if call_id and each.id == call_id), None)
        if asked is None and self._last_shown(result) > since:
            return
        unnumbered = (each for each in self.awaited if not (call_id and each.id))
        asked = asked or next((each for each in unnumbered if result.name in (None, each.name)), None)
        if asked:
            yield self._answer(asked, result)
        elif since == _NEVER:  # else it is another wording of a result that its tool's step gave
            yield self._show(result)

    def _answer(self, asked: _Awaited, result: Message) -> Message:
        self.awaited.remove(asked)
        return self._show(replace(result, name=asked.name, tool_call_id=asked.id or result.tool_call_id))

    def _memory(self, message: Message) -> dict[int, int]:
        return {"assistant": self.replies, "tool": self.tools}.get(message.role, self.prompts)

    def _last_shown(self, message: Message) -> int:
        last = _NEVER
        for mark in _marks(message):
            for memory in (self._memory(message), self.tools):
                if mark in memory:
                    number = memory[mark] = memory.pop(mark)  # what is repeated is forgotten last
                    last = max(last, number)
        return last

    def _show(self, message: Message, memory: dict[int, int] | None = None) -> Message:
        memory = self._memory(message) if memory is None else memory
        for mark in _marks(message):
            memory.pop(mark, None)
            memory[mark] = self.count
            if len(memory) > (MAX_REPLIES if memory is self.replies else MAX_OTHERS):
                del memory[next(iter(memory))]
        if message.role == "user":
            self.last_prompt = self.count
        if message.role != "system":
            self.is_answered = message.role == "assistant" and not message.tool_calls
        self.count += 1
        return message
