"""Rules that apply a profile's explicit keys: its lists of fields, and `clamp`, `drop`, `set` and `rename`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from relaycore.core.repair.content import map_parts, shortened
from relaycore.core.repair.examples import example
from relaycore.core.repair.losses import EFFORTS, LossKind, is_effort, losses_of_edit
from relaycore.core.repair.rule import SILENTLY_DROPPED, WRONG_SHAPE, Rule
from relaycore.core.repair.rules.reasoning import keeps_reasoning
from relaycore.core.repair.tools import map_tools
from relaycore.core.wire.codex import without_account
from relaycore.core.wire.items import Json, digest, json_text, message, text_of, without
from relaycore.profiles import Profile
from relaycore.profiles.paths import ABSENT, PathSteps, edited, parse_path
from relaycore.profiles.schema import Bounds

_ALWAYS_READ = ("model", "input", "stream")
_STANDARD_TYPES = ["message", "reasoning", "function_call", "function_call_output", "function"]
_STANDARD_TYPES += ["input_text", "output_text", "input_image"]

type _Transform = Callable[[Any], Any]


class _Edit(NamedTuple):
    path: str
    steps: PathSteps
    change: _Transform
    only_moves: bool = False
    symptom: str = ""

    def apply(self, rule: Rule, holder: Json, walk: Callable[[Json, PathSteps, _Transform], Json]) -> Json:
        """Make the edit wherever `walk` finds its path, and record it for the rule with whatever it loses."""
        losses: set[LossKind] = set()

        def change(old: Any) -> Any:
            if (new := self.change(old)) is not old and not self.only_moves:
                losses.update(losses_of_edit([step.name for step in self.steps], old, new))
            return new

        if (result := walk(holder, self.steps, change)) is not holder:
            _note_once(rule, self.path, losses, self.symptom)
        return result


class UnreadField(Rule, when=lambda profile: profile.restricts("fields", "item_fields")):
    fix = "A field that is not among those that the upstream reads is left out."
    effect, evidence = "rejected", "servers, reports"
    symptoms = {
        "unknown": "<start>unknown field<rest>",
        "parameter": "Unknown parameter<rest>",
        "argument": "Argument not supported<rest>",
    }
    example = example({**message("user", "Tidy up."), "phase": "x"}, prompt_cache_key="1", profile="plain")

    def repair_tool(self, definition: Json) -> Json:
        return self._with_read_fields(definition, ("tools",))

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        return list(map(self._read_item, items)) if self.profile.restricts("item_fields") else items

    def repair_final_request(self, body: Json) -> Json:
        unread = [name for name in body if name not in _ALWAYS_READ and not self.profile.accepts("fields", name)]
        return self._without((), body, unread)

    def _read_item(self, item: Json) -> Json:
        item = map_parts(item, self._with_read_fields)
        is_for_a_dialect = self.profile.api != "responses" and item.get("type") == "reasoning"
        return item if is_for_a_dialect else self._with_read_fields(item, ("input",))

    def _with_read_fields(self, holder: Json, place: tuple[str, ...] = ("input", "content")) -> Json:
        read, refused = self.profile.reads.item_fields, self.profile.refuses.item_fields or ()
        # A non-standard type is only here because the upstream reads it, so its own fields are kept.
        if read is None or holder.get("type", "message") not in _STANDARD_TYPES or "file_id" in holder:
            unread = [name for name in refused if name in holder]
        else:
            unread = [name for name in holder if name not in read or name in refused]
        return self._without(place, holder, unread) if unread else holder

    def _without(self, place: tuple[str, ...], holder: Json, unread: list[str]) -> Json:
        for name in unread:
            _note_once(self, name, losses_of_edit([*place, name], holder[name]))
        return without(holder, *unread) if unread else holder


class AccountField(Rule, when=lambda profile: not profile.serves_codex_models):
    fix = "`access_programs`, and what `client_metadata` says of an account or a machine, go only to OpenAI."
    effect, evidence = "adapted", "reports"
    example = example("U", access_programs={"cyber": "standard"})

    def repair_final_request(self, body: Json) -> Json:
        if "access_programs" in body:
            self.note("access_programs")
            body = without(body, "access_programs")
        if (given := body.get("client_metadata")) and (kept := without_account(given)) != given:
            # Not recorded as a change: every Codex turn has it, and the session log does not keep it.
            body = {**body, "client_metadata": kept}
        return body


def _note_once(rule: Rule, path: str, losses: set[LossKind], symptom: str = "") -> None:
    """Record a change for each kind of loss, unless one was just recorded for this path."""
    noted = [change.loss for change in rule.run.changes[-8:] if change.rule is type(rule) and change.detail == path]
    kinds: list[LossKind | None] = [*sorted(losses)] if losses else [None]
    for loss in kinds:
        if loss not in noted:
            rule.note(path, symptom, loss=loss)


def _reads_another_field(profile: Profile) -> bool:
    return keeps_reasoning(profile) and profile.reasoning in ("summary", "encrypted_content")


class ReasoningField(Rule, when=_reads_another_field):
    fix = "Reasoning text moves to the field from which the upstream reads it."
    effect, evidence = "dropped", "servers, docs"
    symptoms = {"skipped": SILENTLY_DROPPED}
    example = example("U R A U", profile="ollama")

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        moved = [_in_own_field(item, self.profile) if item.get("type") == "reasoning" else item for item in items]
        if moved != items:
            self.note(self.profile.reasoning)
        return moved


def _in_own_field(item: Json, profile: Profile) -> Json:
    """Move reasoning text to the field from which this upstream reads it."""
    if not (text := text_of(item.get("content"))):
        return item
    if profile.reasoning == "encrypted_content":
        return {"type": "reasoning", "summary": [], "encrypted_content": text}
    return {"type": "reasoning", "id": f"rs_{digest(text, 24)}", "summary": [{"type": "summary_text", "text": text}]}


class BadSetting(Rule, when=lambda profile: bool(profile.clamp)):
    fix = "A value outside the profile's `clamp` gets the nearest valid one, or is left out if none is near."
    effect, evidence = "rejected", "docs, converter"
    symptoms = {"shape": WRONG_SHAPE, "number": "Invalid max_tokens value"}
    example = example("U", reasoning={"summary": "none"}, max_output_tokens=1_000_000)

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        return _edited_history(self, items, _clamps_of(self.profile))

    def repair_final_request(self, body: Json) -> Json:
        if (body.get("text") or {}).get("format", {}) is None:
            self.note("text.format")
            body = {**body, "text": without(body["text"], "format")}
        return _edited_request(self, body, _clamps_of(self.profile))


def _clamps_of(profile: Profile) -> Iterator[_Edit]:
    for path, bounds in profile.clamp.items():
        symptom = "number" if path == "max_output_tokens" else ""
        yield _Edit(path, parse_path(path), partial(_clamped, bounds), symptom=symptom)


def _clamped(bounds: Bounds, value: Any) -> Any:
    if value is ABSENT or value is None:
        return value
    if bounds.one_of is not None and value not in bounds.one_of:
        near = [one for one in bounds.one_of if is_effort(one) and one != "none"] if is_effort(value) else []
        return min(near, key=lambda one: abs(EFFORTS[str(one)] - EFFORTS[value]), default=ABSENT)
    if isinstance(value, str | list) and bounds.max is not None and len(value) > bounds.max:
        return shortened(value, int(bounds.max)) if isinstance(value, str) else value[: int(bounds.max)]
    if type(value) in (int, float):
        value = value if bounds.max is None else min(value, bounds.max)
        return value if bounds.min is None else max(value, bounds.min)
    return value


class ProfileEdit(Rule, when=lambda profile: bool(profile.drop or profile.set or profile.fill or profile.rename)):
    fix = "The profile's own `rename`, `drop`, `set` and `fill` are applied, in that order."
    effect, evidence = "adapted", "the profile"
    example = example("U", include=["x"], overlay={"drop": ["include"], "set": {"reasoning.effort": "high"}})

    def repair_ordered_items(self, items: list[Json]) -> list[Json]:
        return _edited_history(self, items, _edits_of(self.profile))

    def repair_final_request(self, body: Json) -> Json:
        new = _edited_request(self, body, _edits_of(self.profile))
        emptied = [
            name for name, value in new.items() if value == {} and body.get(name) and name not in self.profile.set
        ]
        return without(new, *emptied) if emptied else new


def _edits_of(profile: Profile) -> list[_Edit]:
    edits = [_renaming(old, new) for old, new in profile.rename.items()]
    edits += [_Edit(path, parse_path(path), lambda _: ABSENT) for path in profile.drop]
    edits += [_Edit(path, parse_path(path), partial(_set_to, value)) for path, value in profile.set.items()]
    return edits + [_Edit(path, parse_path(path), partial(_filled_with, value)) for path, value in profile.fill.items()]


def _filled_with(new: Any, old: Any) -> Any:
    return new if old is ABSENT or old is None or old == "" else old


def _set_to(new: Any, old: Any) -> Any:
    return old if old is not ABSENT and json_text(old) == json_text(new) else new


def _renaming(old: str, new: str) -> _Edit:
    """Build a rename within the innermost list element. There, a new name without dots is a sibling of the old one."""
    source, target = parse_path(old), parse_path(new)
    shared = max((index + 1 for index, step in enumerate(source) if step.each is not None), default=0)
    if "." in new:
        target = target[shared:]
    elif shared:
        target = source[shared:-1] + target

    def moved(holder: Any) -> Any:
        value = holder
        for step in source[shared:]:
            value = value.get(step.name, ABSENT) if isinstance(value, dict) else ABSENT
        if value is ABSENT:
            return holder
        return edited(edited(holder, source[shared:], lambda _: ABSENT), target, lambda _: value)

    return _Edit(old, source[:shared], moved, only_moves=True)


def _edited_history(rule: Rule, items: list[Json], edits: Iterable[_Edit]) -> list[Json]:
    history = {"input": items}
    for edit in edits:
        if edit.path.startswith(("input[", "tools[")):
            history = edit.apply(rule, history, _edited_tools_of_items if edit.path.startswith("tools[") else edited)
    return history["input"]


def _edited_request(rule: Rule, body: Json, edits: Iterable[_Edit]) -> Json:
    for edit in edits:
        if not edit.path.startswith("input["):
            body = edit.apply(rule, body, _edited_tools if edit.path.startswith("tools[") else edited)
    return body


def _edited_tools_of_items(history: Json, steps: PathSteps, change: _Transform) -> Any:
    return edited(history, parse_path("input[]"), lambda item: _edited_tools(item, steps, change))


def _edited_tools(holder: Json, steps: PathSteps, change: _Transform) -> Json:
    """Apply an edit under `tools[]` to every tool of a request or item, also inside namespaces."""
    if not isinstance(tools := holder.get("tools"), list):
        return holder
    new = map_tools(tools, lambda tool: next(iter(edited({"tools": [tool]}, steps, change)["tools"]), None))
    return holder if new is tools else {**holder, "tools": new}
