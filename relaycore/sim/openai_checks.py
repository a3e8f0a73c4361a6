"""What OpenAI's Responses API is publicly reported to reject in a history."""

import re
from collections.abc import Callable

from relaycore.sim.script import Json, Rejection

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_PREFIXES |= {"custom_tool_call_output": "ctco", "web_search_call": "ws", "tool_search_call": "tsc"}
_ANSWERS = {"function_call_output": "function_call", "custom_tool_call_output": "custom_tool_call"}
_ANSWERS |= {"tool_search_output": "tool_search_call"}
_FROM_CLIENT = {*_ANSWERS, "message", "agent_message", "additional_tools", "compaction_trigger"}


def check_items(items: list[Json], can_open: Callable[[str], bool], is_stored: Callable[[str], bool]) -> None:
    for index, item in enumerate(items):
        kind = item.get("type", "message")
        if kind == "reasoning" and item.get("content"):
            raise Rejection(
                f"Invalid 'input[{index}].content': array too long. Expected an array with maximum length 0.",
                "array_above_max_length",
            )
        for name in ("id", "call_id"):
            if len(item.get(name) or "") > 64:
                raise Rejection(f"Invalid 'input[{index}].{name}': string too long.", "string_above_max_length")
        if item.get("id") is not None and not item["id"].startswith(prefix := _PREFIXES.get(kind, "")):
            raise Rejection(f"Invalid 'input[{index}].id': '{item['id']}'. Expected an ID that begins with '{prefix}'.")
        parts = [part for part in item.get("content") or () if isinstance(part, dict)]
        for sealed in (item, *parts):
            if sealed.get("encrypted_content") and not can_open(sealed["encrypted_content"]):
                raise Rejection("The encrypted content could not be verified.", "invalid_encrypted_content")
        if kind == "reasoning" and not item.get("encrypted_content") and not is_stored(item.get("id") or ""):
            raise Rejection(f"Item with id '{item.get('id')}' not found. Items are not persisted.", status=404)
        if kind == "compaction_trigger" and index != len(items) - 1:
            raise Rejection("The compaction_trigger must be the last input item.")


def check_strings(items: list[Json]) -> None:
    ids = [item["id"] for item in items if item.get("id")]
    if len(set(ids)) < len(ids):
        raise Rejection(f"Duplicate item found with id {next(one for one in ids if ids.count(one) > 1)}.")
    for index, item in enumerate(items):
        if item.get("type") in ("function_call", "custom_tool_call") and not re.fullmatch(
            r"[\w-]+", item["name"], re.A
        ):
            raise Rejection(f"Invalid 'input[{index}].name': string does not match pattern.", "invalid_value")
        if item.get("type") == "function_call" and len(item.get("arguments") or "") > 1_048_576:
            message = f"Invalid 'input[{index}].arguments': string too long. Expected a maximum length of 1048576."
            raise Rejection(message, "string_above_max_length")


def check_pairing(items: list[Json]) -> None:
    calls: set[tuple[str, str]] = set()
    unanswered: set[tuple[str, str]] = set()
    for index, item in enumerate(items):
        kind, call_id = item.get("type", ""), item.get("call_id")
        if item.get("execution") == "server" or not (kind in _ANSWERS or kind in _ANSWERS.values()):
            if kind == "local_shell_call":
                calls.add(("function_call", call_id or ""))
        elif kind == "function_call_output" and call_id is None and item.get("name"):
            continue
        elif not call_id:
            raise Rejection(f"Missing required parameter: 'input[{index}].call_id'.")
        elif kind not in _ANSWERS:
            calls.add((kind, call_id))
            unanswered.add((kind, call_id))
        elif (_ANSWERS[kind], call_id) in calls:
            unanswered.discard((_ANSWERS[kind], call_id))
        else:
            raise Rejection(f"No tool call found for function call output with call_id {call_id}.")
    if unanswered:
        raise Rejection(f"No tool output found for function call {min(unanswered)[1]}.")


def check_partners(items: list[Json], reasoning_before: dict[str, str]) -> None:
    """`reasoning_before` maps the id of an item that was issued after reasoning to that reasoning's id."""
    present = {item.get("id") for item in items}
    for index, item in enumerate(items):
        if (partner := reasoning_before.get(item.get("id") or "")) and partner not in present:
            raise Rejection(
                f"Item '{item['id']}' of type 'message' was provided without its required 'reasoning' item."
            )
        if item.get("type") == "reasoning" and item.get("id"):
            following = next((other for other in items[index:] if other.get("type") != "reasoning"), {})
            is_clients = following.get("type", "message") in _FROM_CLIENT and following.get("execution") != "server"
            if is_clients and following.get("role") != "assistant":
                raise Rejection(
                    f"Item '{item['id']}' of type 'reasoning' was provided without its required following item."
                )


def check_namespaces(body: Json, items: list[Json]) -> None:
    tools = [tool for holder in (body, *items) for tool in holder.get("tools") or ()]
    homes: dict[str, set[str]] = {}
    for tool in tools:
        is_group = tool["type"] == "namespace"
        for member in tool.get("tools") or () if is_group else [tool]:
            homes.setdefault(member.get("name", ""), set()).add(tool["name"] if is_group else "functions")
    for item in items:
        if item.get("type") in ("function_call", "custom_tool_call") and not item.get("namespace"):
            found = homes.get(item["name"], {"functions"})
            if "functions" not in found and len(found) == 1:
                raise Rejection(f"Missing namespace for function_call '{item['name']}'.")


def check_chatgpt(body: Json, items: list[Json]) -> None:
    for broken, message in (
        (body.get("store") is not False, "Store must be set to false"),
        (body.get("stream") is not True, "Stream must be set to true"),
        (isinstance(body.get("input"), str), "Input must be a list"),
        (body.get("previous_response_id"), "Unsupported parameter: previous_response_id"),
        (any(item.get("role") == "system" for item in items), "System messages are not allowed"),
    ):
        if broken:
            raise Rejection(message, "detail")
