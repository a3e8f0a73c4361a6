"""Rules for a request's top-level fields."""

from relaycore.core.repair.examples import example
from relaycore.core.repair.rule import WRONG_SHAPE, RepairContext, Rule
from relaycore.core.repair.tools import ToolNames
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES
from relaycore.core.wire.items import Json, input_items, message, value_at
from relaycore.profiles import Profile


def is_thinking(body: Json, profile: Profile) -> bool:
    whole = profile.set.get("reasoning", body.get("reasoning"))
    effort = profile.set.get("reasoning.effort", value_at(whole, "effort"))
    return effort != "none" or not profile.takes_effort


class ForcedTool(Rule, when=lambda profile: profile.tool_choice != "any" or profile.lowers_tools):
    fix = "A `tool_choice` that the upstream refuses becomes `auto`, and a closing message asks for the tools."
    effect, evidence = "rejected", "converter"
    symptoms = {
        "while thinking": "Thinking mode does not support this tool_choice",
        "shape": WRONG_SHAPE,
        "unsupported": "<start>tool_choice<a>not support<rest>",
        "incompatible": "<start>tool_choice<a>thinking<rest>",
    }
    implies = {"tool_choice": "auto"}
    example = example("U", tool_choice="required")

    def repair_final_request(self, body: Json) -> Json:
        choice, mode = body.get("tool_choice"), self.profile.tool_choice
        can_force = mode in ("any", "named") or (mode == "named_unless_thinking" and not self.run.thinking)
        kind = choice["type"] if isinstance(choice, dict) else None
        if not isinstance(choice, dict):
            if choice != "required" or can_force:
                return body
            demand = "Answer by calling a tool."
        elif kind == "allowed_tools":
            tools = choice["tools"] if isinstance(choice.get("tools"), list) else []
            if mode == "any":
                named = [_as_declared(tool, self.run) if isinstance(tool, dict) else tool for tool in tools]
                return body if named == tools else {**body, "tool_choice": {**choice, "tools": named}}
            allowed = ", ".join(_flat(tool, self.run.names) for tool in tools if isinstance(tool, dict))
            is_required = choice.get("mode") == "required"
            demand = f"Answer by calling one of: {allowed}." if is_required else f"Call only: {allowed}."
        elif kind in ("function", "custom") and can_force:
            return body if (chosen := _as_declared(choice, self.run)) is choice else {**body, "tool_choice": chosen}
        elif mode != "auto" and _is_passed_on(kind or "", self.run):
            return body
        else:
            demand = f"Answer by calling {_flat(choice, self.run.names)}."
        self.note("tool_choice", "" if kind in (None, "function", "custom") else "shape", loss="setting")
        closing = self.run.apply_hooks("repair_ordered_items", [self.run.repair_inserted(message("developer", demand))])
        return {**body, "tool_choice": "auto", "input": [*input_items(body), *closing]}


def _as_declared(choice: Json, run: RepairContext) -> Json:
    """Rewrite a choice of one tool with the name and type that the upstream knows it by."""
    if choice.get("type") not in CLIENT_TOOL_TYPES or not run.profile.lowers_tools:
        return choice
    name = _flat(choice, run.names)
    is_custom = any(tool.get("name") == name and tool["type"] == "custom" for tool in run.tools or ())
    return {"type": "custom" if is_custom else "function", "name": name}


def _is_passed_on(kind: str, run: RepairContext) -> bool:
    """Whether a choice of this built-in tool means something to the upstream."""
    if kind in CLIENT_TOOL_TYPES or not run.profile.accepts("tools", kind):
        return False
    return run.profile.tool_choice == "any" or kind in ("web_search", "web_search_2025_08_26")


def _flat(tool: Json, names: ToolNames) -> str:
    return names.flat(str(tool.get("namespace") or ""), str(tool.get("name") or tool.get("type")))


class ChatgptBackend(Rule):
    fix = "For the ChatGPT backend: `store` off, `stream` on, `system` as `developer`."
    effect, evidence = "rejected", "reports"
    symptoms = {
        "store": "Store must be set to false",
        "stream": "Stream must be set to true",
        "input": "Input must be a list",
        "system": "System messages are not allowed",
    }
    example = example("S U", profile="chatgpt")
    item_types = ("message",)

    def repair_request(self, body: Json) -> Json:
        for name, value in (("store", False), ("stream", True), ("input", self.run.items)):
            if body.get(name) is not value:
                self.note(name, name)
                body = {**body, name: value}
        return body

    def repair_item(self, item: Json) -> Json:
        if item["role"] != "system":
            return item
        self.note("a system message", "system")
        return {**item, "role": "developer"}
