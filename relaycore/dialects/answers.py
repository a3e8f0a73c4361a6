"""The Responses events that both decoders write."""

from collections.abc import Iterable, Iterator

from relaycore.wire.errors import error_in
from relaycore.wire.items import Json, json_or_none

REASONING, TEXT = "response.reasoning_text.delta", "response.output_text.delta"


def created(answer: Json) -> Json:
    """The upstream's id is left behind: some are empty, and some are the same for every answer."""
    model = answer.get("model")
    return {"type": "response.created", "response": {"model": model} if model else {}}


def done(item: Json) -> Json:
    return {"type": "response.output_item.done", "item": item}


def reasoning_done(envelope: str) -> Json:
    return done({"type": "reasoning", "summary": [], "encrypted_content": envelope})


def message_done() -> Json:
    return done({"type": "message", "role": "assistant"})


def calls_done(calls: Iterable[tuple[str, str, str]]) -> Iterator[Json]:
    """Each is an id, a name and arguments. The index keeps equal calls apart."""
    for index, (call_id, name, arguments) in enumerate(calls):
        call = {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments.strip() or "{}"}
        yield done(call) | {"output_index": index}


def is_whole(arguments: str) -> bool:
    return isinstance(json_or_none(arguments), dict)


def usage(prompt: int, cached: int, output: int, reasoning: int) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }


def count(counts: Json, *paths: str) -> int:
    """The first of these that is there and is not 0."""
    for path in paths:
        value: object = counts
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value and isinstance(value, int | float):
            return int(value)
    return 0


def ending(status: str, counted: Json | None, **details: Json) -> Json:
    response = {"status": status, **details}
    return {"type": f"response.{status}", "response": response | {"usage": counted} if counted else response}


def at_the_limit(counted: Json | None) -> Json:
    return ending("incomplete", counted, incomplete_details={"reason": "max_output_tokens"})


def filtered(reason: str, counted: Json | None) -> Json:
    """Codex asks again after an incomplete answer, and after any code but this one."""
    message = f"The upstream's content filter stopped the answer ({reason})."
    return ending("failed", counted, error={"code": "invalid_prompt", "message": message})


def broken_off(reason: str, counted: Json | None) -> Json:
    message = f"The upstream broke off its answer ({reason})."
    return ending("failed", counted, error={"code": "server_error", "message": message})


def failed(document: Json) -> Json:
    error = error_in(document)
    fields = {"code": error.code, "message": error.message, "type": error.kind, "param": error.param}
    return ending("failed", None, error={name: value for name, value in fields.items() if value})
