"""A scripted model on loopback, with OpenAI's chat completions and Responses, streamed or not.

    with MockModel() as model:
        model.script(use("get_weather", city="Oslo"), say("Sunny."))

It needs only the standard library, so it runs in either environment.
"""

import itertools
import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_serials = itertools.count(1)


@dataclass(frozen=True)
class Reply:
    text: str | None = None
    calls: tuple = ()
    """Pairs of a tool's name and its arguments."""
    input_tokens: int = 100
    output_tokens: int = 10
    cached_tokens: int = 0
    cut_short: str | None = None
    """`length` or `content_filter`."""
    status: int = 200

    def but(self, **changes):
        return replace(self, **changes)


def say(text):
    return Reply(text)


def use(tool, /, **arguments):
    return Reply(calls=((tool, arguments),))


def fail(status=400):
    return Reply(status=status)


class MockModel:
    """Answers each request with the script's next reply. A function in the script is called for its reply."""

    def __init__(self):
        self.requests = []
        self._replies = deque()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def script(self, *replies):
        """Forget the requests so far, and the replies that were not asked for."""
        self.requests, self._replies = [], deque(replies)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        self.requests.append(request)
        reply = self._replies.popleft() if self._replies else Reply("the script has ended", status=400)
        return reply() if callable(reply) else reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.answer(request)
        is_chat = self.path.endswith("/chat/completions")
        if reply.status != 200:
            body = json.dumps({"error": {"message": reply.text or "mock failure", "type": "mock"}})
        elif request.get("stream"):
            body = "".join((_chat_stream if is_chat else _response_stream)(request, reply))
        else:
            body = json.dumps((_chat if is_chat else _response)(request, reply))
        with suppress(ConnectionError):  # the caller was cancelled
            self.send_response(reply.status)
            self.send_header("Content-Type", "application/json" if body[0] == "{" else "text/event-stream")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("x-should-retry", "false")
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat(request, reply):
    message = {"role": "assistant", "content": reply.text}
    for name, arguments in reply.calls:
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{next(_serials)}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    finish = reply.cut_short or ("tool_calls" if reply.calls else "stop")
    return {
        "id": f"chatcmpl-{next(_serials)}",
        "object": "chat.completion",
        "created": 1,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def _chat_stream(request, reply):
    whole = _chat(request, reply)
    [choice], usage = whole.pop("choices"), whole.pop("usage")
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(reply.text or "") if half)]
    calls = enumerate(choice["message"].get("tool_calls", ()))
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in calls]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if request.get("stream_options", {}).get("include_usage"):  # as OpenAI does: only when asked
        chunks.append({"choices": [], "usage": usage})
    for chunk in chunks:
        yield f"data: {json.dumps(whole | {'object': 'chat.completion.chunk'} | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _response(request, reply):
    items = []
    if reply.text is not None:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        items.append({"type": "message", "role": "assistant", "content": [part]})
    for name, arguments in reply.calls:
        call = {"call_id": f"call_{next(_serials)}", "name": name, "arguments": json.dumps(arguments)}
        items.append({"type": "function_call", **call})
    cut_short = {"length": "max_output_tokens"}.get(reply.cut_short, reply.cut_short)
    return {
        "id": f"resp_{next(_serials)}",
        "object": "response",
        "created_at": 1,
        "model": request["model"],
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": cut_short and {"reason": cut_short},
        "output": [{"id": f"item_{next(_serials)}", "status": "completed", **item} for item in items],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _response_stream(request, reply):
    whole = _response(request, reply)
    events = [("created", {"response": whole | {"status": "in_progress", "output": [], "usage": None}})]
    for index, item in enumerate(whole["output"]):
        events += [(name, {"output_index": index, **fields}) for name, fields in _item_events(item)]
    events.append((whole["status"], {"response": whole}))
    for number, (name, fields) in enumerate(events):
        event = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _item_events(item):
    if item["type"] == "message":
        [part], place = item["content"], {"item_id": item["id"], "content_index": 0}
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", {**place, "part": part | {"text": ""}}
        for half in _halves(part["text"]):
            yield "output_text.delta", {**place, "delta": half, "logprobs": []}
        yield "output_text.done", {**place, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    else:
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": item["arguments"]}
        yield "function_call_arguments.done", {"item_id": item["id"], "arguments": item["arguments"]}
    yield "output_item.done", {"item": item}
