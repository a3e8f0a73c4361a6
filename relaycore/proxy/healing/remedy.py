"""Remedies, what each may lose, and the restrictions that none may lift. docs/healing.md has the table."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import Any, Literal, NamedTuple

from relaycore.core.repair import Change, LossKind
from relaycore.core.repair.losses import losses_of_edit
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES
from relaycore.core.wire.items import Json, json_text
from relaycore.core.wire.safe_words import FIELD_NAMES
from relaycore.profiles.layers import narrowed
from relaycore.profiles.paths import is_field_name
from relaycore.proxy.healing.features import settings_of, tools_in

type Loss = tuple[LossKind, object]
"""A kind of loss, and the item, tool or field that is lost."""
type Remedies = tuple[Remedy, ...]

# What a remedy may lose. The more specific the error, the more is allowed.
LOSSLESS: frozenset[LossKind] = frozenset()
ON_A_GUESS: frozenset[LossKind] = frozenset({"image", "tool", "reasoning", "effort", "setting"})
WHEN_NAMED: frozenset[LossKind] = ON_A_GUESS | {"file", "history"}
WHEN_MEASURED: frozenset[LossKind] = WHEN_NAMED | {"text"}


_CAPS = ("max_output_tokens", "max_tool_calls")
_TUNING = {"temperature", "top_p", "top_k", "min_p", "seed", "reasoning.effort", "text.verbosity", "personality"}
_TUNING |= {"frequency_penalty", "presence_penalty", "repetition_penalty", "thinking", "chat_template_kwargs"}
_TUNING |= {"tools.search_context_size", "tools.user_location"}
_RESTRICTS_NOTHING = {("service_tier", "default"), ("service_tier", "priority"), ("prompt_cache_retention", "24h")}
# Vendors keep adding fields, so an unknown one is judged by its name.
_RESTRICTING_NAME = re.compile(
    r"max|limit|budget|cost|price|tier|quota|stor(e|ag)|retain|retention|zdr|priva|train|collect|logg|salt|data|region"
    r"|geo|residen|rout|provider|model|fallback|allow|deny|block|forbid|only|require|safe|guard|polic|moderat|sandbox"
    r"|approv|access|strict|schema|format|grammar|guided|regex|stop|choice|parallel|trunc|background|includ|logprob"
    r"|conversation|prompt|(^|_)(no|not|opt|disable)(_|$)",
    re.IGNORECASE,
)
_KIND_OF_LIMIT: dict[str, LossKind] = {
    **dict.fromkeys(("output", "arguments", "description", "text", "history_bytes", "body_bytes"), "text"),
    **dict.fromkeys(("images", "image_bytes", "image_side"), "image"),
    "tools": "tool",
}


class Remedy(NamedTuple):
    """A change to try after an error, as an overlay on the profile in the form that users write."""

    overlay: Json
    fallback: str = ""
    """The name of the fallback, if the error did not point at this remedy."""
    scope: Literal["turn", "history", "thread", "channel"] = "thread"
    """How widely it is remembered. A `thread` remedy may be widened to the channel; a `history` one never is."""
    may_cut: bool = False
    """Whether it may cut text, because the error gave a size."""
    refused_ciphertexts: frozenset[str] = frozenset()
    """These are left out of the request."""
    tried_for: str = ""
    """The id of the fault that it was tried for."""
    loses: frozenset[Loss] = frozenset()
    """What it loses, which is known once a request has been repaired with it."""

    @property
    def is_harmless(self) -> bool:
        """Whether the remedy is lossless and aims at what the error named, so that a mistake is harmless."""
        return not (self.fallback or self.loses)

    def __str__(self) -> str:
        return self.fallback or (
            "without ciphertext that was refused" if self.refused_ciphertexts else json_text(self.overlay)
        )


def combined(overlays: Iterable[Json]) -> Json:
    nothing: Json = {}
    return reduce(narrowed, overlays, nothing)


def edited_paths(overlay: Json) -> set[str]:
    return {path for edit in ("drop", "clamp", "set") for path in overlay.get(edit, ())}


def edited_settings(overlay: Json, body: Json) -> dict[str, Any]:
    """Return the request's settings that an overlay edits, alone or with their group, by path."""
    edited = edited_paths(overlay)
    return {path: value for path, value in settings_of(body) if edited & {path, path.partition(".")[0]}}


def is_inert(path: str, value: Any) -> bool:
    """Whether the answer is the same without this field."""
    return not losses_of_edit(path.split("."), value) and not is_restriction(path, value)


def is_restriction(path: str, value: Any) -> bool:
    """Whether a field restricts cost, privacy, routing, what the model may do or what it must return."""
    if value is None or path in _TUNING or path.partition(".")[0] in _TUNING:
        return False
    if isinstance(value, str) and (path, value) in _RESTRICTS_NOTHING:
        return False
    if path.startswith(("prompt_cache_retention", "prompt_cache_options")):
        return True  # These fields limit how long the upstream may keep the prompt.
    has_effect = bool(losses_of_edit(path.split("."), value))
    return has_effect and (isinstance(value, dict | list) or bool(_RESTRICTING_NAME.search(path)))


def restrictions_in(body: Json, is_codex: bool = False) -> dict[str, Any]:
    found = {path: value for path, value in settings_of(body) if is_restriction(path, value)}
    if is_codex:  # Codex runs parallel calls whatever it asked for, so this restricts nothing.
        found.pop("parallel_tool_calls", None)
    return found


def keeps_restrictions_and_tools(given: Json, sent: Json, is_codex: bool = False) -> bool:
    """Whether `sent` restricts the model and the upstream at least as `given` does, and still has tools."""
    now = dict(settings_of(sent))
    for path, value in restrictions_in(given, is_codex).items():
        is_tighter = path in _CAPS and type(now.get(path)) is type(value) is int and now[path] < value
        if now.get(path) != value and not is_tighter:
            return False
    old, new = list(tools_in(given)), list(tools_in(sent))
    own_before, own_after = ([tool for tool in tools if tool["type"] in CLIENT_TOOL_TYPES] for tools in (old, new))
    withheld = max(0, len(own_before) - len(own_after))
    if (own_before and not own_after) or (_strict_schemas(old) - _strict_schemas(new)).total() > withheld:
        return False
    hosted = [tool for tool in new if tool["type"] not in CLIENT_TOOL_TYPES]
    return all(_is_as_restricted(tool, old) for tool in hosted)


def lifts_a_restriction(overlay: Json, body: Json, is_codex: bool) -> bool:
    """Whether an overlay visibly lifts a restriction. `keeps_restrictions_and_tools` checks the resulting request."""
    raised = [path for path, bound in overlay.get("clamp", {}).items() if path not in _CAPS or type(bound) is not int]
    edited = {*overlay.get("drop", ()), *overlay.get("set", ()), *raised}
    if "tool_choice" in overlay or "forced-tool" in overlay.get("select", ()):
        edited.add("tool_choice")
    if "tools[].strict" in edited or {"strict-mix", "strict-schema"} & {*overlay.get("select", ())}:
        return any(tool.get("strict") for tool in tools_in(body))
    restricted = restrictions_in(body, is_codex)
    return any(path in edited or path.partition(".")[0] in edited for path in restricted) or any(
        path.startswith(f"{one}.") for path in edited for one in restricted
    )


def losses_in(changes: Iterable[Change]) -> frozenset[Loss]:
    return frozenset(
        (change.loss, change.detail if change.position is None else change.position)
        for change in changes
        if change.loss
    )


def added_losses(overlay: Json, before: frozenset[Loss], after: frozenset[Loss]) -> frozenset[Loss]:
    """Return the losses that an overlay adds. Lowering a limit counts even for items that were already cut."""
    lowered = {_KIND_OF_LIMIT.get(name) for name in overlay.get("limits", ())}
    again = {loss for loss in after if loss[0] in lowered or loss[1] in overlay.get("clamp", ())}
    if "reasoning.effort" in (*overlay.get("clamp", ()), *overlay.get("drop", ())):
        again.add(("effort", "reasoning.effort"))  # Any change from the user's effort is a loss, even a rise.
    return frozenset(loss for loss in (after - before) | again if not _is_unknown_field(loss))


def _is_unknown_field(loss: Loss) -> bool:
    """Whether the lost field is in no known API. If this upstream refuses it too, dropping it loses nothing."""
    kind, path = loss[0], str(loss[1])
    name = path.rpartition(".")[2]
    return kind == "setting" and is_field_name(name) and path not in _TUNING and name not in FIELD_NAMES


def _strict_schemas(tools: list[Json]) -> Counter[str]:
    return Counter(json_text(tool.get("parameters")) for tool in tools if tool.get("strict"))


def _is_as_restricted(hosted: Json, given: list[Json]) -> bool:
    same_type = [tool for tool in given if tool["type"] == hosted["type"]]
    return not same_type or any(
        all(hosted.get(name) == value for name, value in tool.items() if is_restriction(f"tools.{name}", value))
        for tool in same_type
    )
