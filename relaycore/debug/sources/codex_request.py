"""The request that Codex would send for a thread, less the user's next message."""

import re
from contextlib import suppress

from relaycore.core.repair.tools import DEFAULT_NAMESPACE, declarations, is_valid_name
from relaycore.core.wire.codex import METADATA
from relaycore.core.wire.item_types import OUTPUT_TYPE_OF_CALL, OUTPUT_TYPES, TOOL_HOLDER_TYPES
from relaycore.core.wire.items import Json, message, without
from relaycore.debug.sources.rollout import Rollout, StoredItem
from storage import LoggedTurn, SessionLog, StorageError, upkeep

_ON_PLANNING = re.compile(r"^## (Planning|`update_plan`)\n.*?(?=^##? |\Z)", re.MULTILINE | re.DOTALL)
_OUTPUT_OF = {**OUTPUT_TYPE_OF_CALL, "local_shell_call": "function_call_output"}


def _logged_turn(log: SessionLog, rollout: Rollout) -> LoggedTurn | None:
    """Return the thread's last logged turn that declared tools. A fork with none uses its origin's."""
    if not log.config.database.exists():
        return None
    for thread in filter(None, (rollout.id, rollout.meta.get("forked_from_id"))):
        with suppress(StorageError):
            for header in reversed(upkeep.turns(log, str(thread))[-3:]):
                turn = log.load(header.owner, header.response_id, header.thread)
                if turn and (turn.settings.get("tools") or _declared(turn.items)):
                    return turn
    return None


class ThreadRequest:
    """The request that Codex would send next for a rollout."""

    def __init__(self, rollout: Rollout, log: SessionLog | None = None) -> None:
        """A rollout lacks the tools' schemas, so they are taken from the `log` if it has the thread."""
        self.rollout, self.stored = rollout, rollout.live()
        self.logged = _logged_turn(log, rollout) if log else None
        items = [stored.item for stored in self.stored]
        self.is_lite = any(item["type"] == "additional_tools" for item in items) and not rollout.state.has_left_lite
        made = [] if self.is_lite else _opening(rollout, items, self.logged)
        self.is_lite |= any(item["type"] == "additional_tools" for item in made)
        self.numbered: list[tuple[Json, StoredItem | None]] = [(item, None) for item in made]
        """The request's `input`. Items that Codex makes for each request have no stored form."""
        self.numbered += _paired(self.stored, rollout, self.is_lite)

    def body(self, model: str = "") -> Json:
        """Return the request's body. `model` is used if the thread never had a turn, and so names none."""
        state, items = self.rollout.state, [item for item, _ in self.numbered]
        reasoning = {"context": "all_turns"} if self.is_lite else {"summary": "auto"}
        body: Json = {
            "model": state.model or model,
            "stream": True,
            "input": items,
            "tool_choice": "auto",
            "parallel_tool_calls": not self.is_lite,
            "reasoning": reasoning | ({"effort": state.effort} if state.effort else {}),
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": self.rollout.id,
        }
        logged = self.logged.settings if self.logged else {}
        if not self.is_lite:
            body["tools"] = logged.get("tools") or _inferred_tools(items)
        if logged.get("model") == body["model"]:
            body |= {name: logged[name] for name in ("reasoning", "text") if name in logged}
        return body


def _opening(rollout: Rollout, items: list[Json], logged: LoggedTurn | None) -> list[Json]:
    """Return the items that Codex puts before the history: tools and its base prompt."""
    opening = []
    if logged and not logged.settings.get("tools") and not _declared(items):
        opening += [item for item in logged.items[:1] if item.get("type") == "additional_tools"]
    prompt, tools = rollout.base_prompt, (logged.settings.get("tools") if logged else None) or []
    # Codex removes the planning section from its own prompt when `update_plan` is off, as it is by default.
    if rollout.prompt_source == "model" and all(one.get("name") != "update_plan" for one in (*tools, *items)):
        prompt = _ON_PLANNING.sub("", prompt)
    return [*opening, message("developer", prompt)] if prompt else opening


def _paired(history: list[StoredItem], rollout: Rollout, is_lite: bool) -> list[tuple[Json, StoredItem | None]]:
    """Pair calls and outputs as Codex does: it answers a call with no output, and drops an output with no call."""
    calls = {(_OUTPUT_OF.get(one.item["type"]), one.item.get("call_id")) for one in history}
    outputs = {(one.item["type"], one.item.get("call_id")) for one in history}
    paired: list[tuple[Json, StoredItem | None]] = []
    for stored in history:
        item = stored.item
        kind, call_id = item["type"], item.get("call_id")
        is_paired = call_id is not None and item.get("execution") != "server"
        is_orphan = kind in OUTPUT_TYPES and is_paired and (kind, call_id) not in calls
        if is_orphan or (kind == "configuration_update" and not rollout.state.is_in_catalog):
            continue
        paired.append((_as_sent(item, is_lite, keeps_metadata=rollout.provider == "openai"), stored))
        if kind in _OUTPUT_OF and is_paired and (_OUTPUT_OF[kind], call_id) not in outputs:
            nothing_found = {"status": "completed", "execution": "client", "tools": []}
            result = nothing_found if kind == "tool_search_call" else {"output": "aborted"}
            paired.append(({"type": _OUTPUT_OF[kind], "call_id": call_id, **result}, None))
    return paired


def _as_sent(item: Json, is_lite: bool, keeps_metadata: bool) -> Json:
    """Return an item as Codex sends it."""
    prefix, _, rest = (item.get("id") or "").partition("_")
    sent = dict(item) if keeps_metadata else without(item, METADATA)
    if not (prefix and rest):
        sent.pop("id", None)
    for name in ("content", "output") if is_lite else ():
        if isinstance(sent.get(name), list):
            sent[name] = [part and without(part, "detail") for part in sent[name]]
    if item["type"] == "reasoning":
        sent.setdefault("content", None)
        sent.setdefault("encrypted_content", None)
    return sent


def _declared(items: list[Json]) -> set[str]:
    """Return the namespaces, and the tools outside one, that the history itself declares."""
    holders = (item for item in items if item.get("type") in TOOL_HOLDER_TYPES)
    return {one.tool.namespace or one.tool.name for item in holders for one in declarations(item.get("tools"), None)}


def _inferred_tools(items: list[Json]) -> list[Json]:
    """Declare the shell and every tool that the thread called. A rollout has no schemas, so any arguments fit."""
    tools, declared = {"exec_command": _function("exec_command")}, _declared(items)
    calls = (item for item in items if item["type"] in ("function_call", "custom_tool_call"))
    for kind, name, namespace in dict.fromkeys((one["type"], one["name"], one.get("namespace")) for one in calls):
        group = "" if namespace == DEFAULT_NAMESPACE else namespace
        if (group or name) in declared or not (is_valid_name(name) and is_valid_name(group or name)):
            continue
        if kind == "custom_tool_call":
            if name == "apply_patch":
                tools[name] = {"type": "custom", "name": name, "description": "", "format": {"type": "text"}}
        elif not group:
            tools.setdefault(name, _function(name))
        else:
            holder = tools.setdefault(group, {"type": "namespace", "name": group, "description": group, "tools": []})
            if holder["type"] == "namespace":
                holder["tools"].append(_function(name))
    return list(tools.values())


def _function(name: str) -> Json:
    schema = {"type": "object", "properties": {}}
    return {"type": "function", "name": name, "description": "", "strict": False, "parameters": schema}
