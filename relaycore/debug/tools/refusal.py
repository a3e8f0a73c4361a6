"""An error that no rule accounts for: what is known of it, what may be at fault, and what to do next."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from relaycore.core.answer.receipt import advice_on_context
from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.items import Json, input_items, is_from_model, json_text, may_be_from_model
from relaycore.core.wire.text import printable
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.tools.differences import origins_of
from relaycore.debug.tools.transcript import describe
from relaycore.profiles import Profile
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.healing.error_text import parse_error
from relaycore.proxy.healing.features import Feature, RequestInventory, without_feature
from relaycore.proxy.healing.overflow import TokenCounts
from relaycore.proxy.healing.remedy import Remedies

_BYTES_PER_TOKEN = 4


class CommandLines(NamedTuple):
    """Writes the commands that advice names, ready to be pasted."""

    line: Callable[..., str]
    source: tuple[str, ...] = ("FILE",)
    """The arguments that name the request."""
    thread: str = ""
    """The request's thread, if Codex has it."""
    needed_to_send: str = ""
    """What must hold before a command can send to the request's channel, if it cannot now."""

    def for_sending(self, command: str, *more: str) -> str:
        return self.for_request(command, *more) + (f", once {self.needed_to_send}," if self.needed_to_send else "")

    def for_request(self, command: str, *more: str) -> str:
        return f"`{self.line(command, *self.source, *more)}`"

    def for_thread(self, command: str, *more: str) -> str:
        return f"`{self.line(command, self.thread, *more)}`"

    def plain(self, *words: str) -> str:
        return f"`{self.line(*words)}`"

    def through_the_relay(self) -> str:
        copy = f", or make a copy: {self.for_thread('rescue')}" if self.thread else ""
        return f"Go on through the relay, which repairs this{copy}."


class Advice(NamedTuple):
    verdict: str
    next_step: str


def advice_on_overflow(
    request: Json, counts: TokenCounts, is_compaction: bool, profile: Profile, commands: CommandLines
) -> Advice:
    """Return the advice for a prompt that is too large. Compaction helps only if it can remove enough."""
    sizes = f" of {counts.window:,} tokens" if counts.window else ""
    sizes += f" (it has {counts.prompt:,})" if counts.window and counts.prompt else ""
    enlarge = advice_on_context(profile, counts.prompt or len(json_text(request).encode()) // _BYTES_PER_TOKEN)
    items = input_items(request)
    if not (request.get("previous_response_id") or any(map(may_be_from_model, items))):
        return Advice(
            f"The first message, with its instructions and tools, exceeds the model's context{sizes}.", enlarge
        )
    standing = {**request, "input": [item for item in items if item.get("role") in ("system", "developer")]}
    standing["input"] += [item for item in items if item.get("type") == "additional_tools"]
    share = len(json_text(standing)) / len(json_text(request))
    if counts.window and counts.prompt and counts.prompt * share > counts.window:
        return Advice(f"The instructions and tools alone exceed the model's context{sizes}.", enlarge)
    verdict = f"The history is longer than the model's context{sizes}"
    rescue = f"{commands.for_thread('rescue')} makes a shorter copy of the thread." if commands.thread else ""
    if is_compaction:
        return Advice(f"{verdict}, even for a summary.", rescue or enlarge)
    return Advice(f"{verdict}.", "Compact it, with /compact in Codex." + (rescue and f" If that fails, {rescue}"))


def advice_on(status: int, error: ApiError, cause: Cause, commands: CommandLines) -> Advice:
    """Return what is known of an error that no rule accounts for, and what to do next."""
    minimize = commands.for_sending("minimize", "-o", "small.json")
    without = commands.for_thread("rescue", "--without", "N")
    check = f"{commands.plain('doctor')} checks the channels, their keys and their models."
    models = f"Give its route another one. {commands.plain('models')} lists the routes' models."
    again = f"Try again; {commands.for_sending('replay')} sends this very request."
    for applies, verdict, next_step in (
        (
            cause is Cause.MODERATION,
            "The upstream's moderation refused it, so it is not tried again. What set it off is likely among the "
            "new items.",
            f"{minimize} finds the words"
            + (f", and {without} goes on without their item." if commands.thread else "."),
        ),
        ("supported API model names" in error.message, "The upstream has no such model.", models),
        (cause is Cause.OVERFLOW, "The request is longer than the model's context.", ""),
        (
            cause is Cause.CIPHERTEXT,
            "Another account encrypted part of the history; the relay retries without it.",
            commands.through_the_relay(),
        ),
        (
            error.code == "previous_response_not_found",
            "The upstream does not know this response id.",
            "Send the whole history in place of previous_response_id.",
        ),
        (
            error.code == "relay_refused",
            "The relay refused this request itself.",
            f"Correct what the error names. {commands.for_request('show', '--client')} prints the request.",
        ),
        (
            status in (403, 429) or cause in (Cause.KEY, Cause.ACCOUNT),
            "The channel's key, balance or quota is at fault, not the request.",
            check,
        ),
        (status == 404, "The upstream does not know this path or model: check the channel's url and the route.", check),
        (
            cause is Cause.BUSY or (status >= 500 and cause is not Cause.REQUEST),
            "The upstream was unavailable, whatever the request.",
            again,
        ),
        (
            error.code == "interrupted",
            "The connection or the stream broke; nothing in the request was rejected.",
            again,
        ),
    ):
        if applies:
            return Advice(verdict, next_step)
    return Advice("No known rule accounts for this error.", f"{minimize} finds what causes it.")


_USUAL = {Feature("parts", "input_text"), Feature("field", "stream"), Feature("items", "message")}


@dataclass
class RefusalFacts:
    """What is known of a refused request, for an error that may have no rule."""

    url: str
    body_bytes: int
    images: int
    image_bytes: int
    place: str | None = None
    """What the error names, in the request as it was sent."""
    client_position: int | None = None
    """The position of that item in the client's request."""
    new_items: list[str] = field(default_factory=list)
    """The client's items that the upstream had not accepted before."""
    attempts: list[Json] = field(default_factory=list)


def facts_of(exchange: Exchange, error: ApiError, sent: Json, client: Json) -> RefusalFacts:
    urls = RequestInventory(sent).image_urls
    size = len(exchange.sent or json_text(sent).encode())
    facts = RefusalFacts(exchange.url.partition("?")[0], size, len(urls), sum(map(len, urls)), _place(error, sent))
    items = input_items(client)
    if facts.place and sent is not client and (found := re.match(r"input\[(\d+)]", facts.place)):
        facts.client_position = origins_of(items, input_items(sent)).get(int(found[1]))
    start = _start_of_last_answer(items) if exchange.accepted_items is None else exchange.accepted_items
    facts.new_items = [f"input[{at}] {describe(items[at])}" for at in range(start, len(items))]
    facts.attempts = exchange.attempts
    return facts


def _start_of_last_answer(items: list[Json]) -> int:
    """Return where the model's last answer starts. The items before it were accepted."""
    end = next((at for at in reversed(range(len(items))) if is_from_model(items[at])), 0)
    while end and is_from_model(items[end - 1]):
        end -= 1
    return end


def _place(error: ApiError, sent: Json) -> str | None:
    """Describe the part of a request that an error names."""
    parsed, items = parse_error(error, sent), input_items(sent)
    for path, value, holders in parsed.places:
        item = (*holders, value)[1] if path.startswith("input[]") else None
        index = next((at for at, one in enumerate(items) if one is item), None)
        if item and index is not None:
            return f"{path.replace('[]', f'[{index}]', 1)}, in {describe(item)}"
        named = next((one["name"] for one in (value, *holders[::-1]) if isinstance(one, dict) and one.get("name")), "")
        return printable(f"{path}, in the tool {named}" if path.startswith("tools[]") and named else path)
    inventory = RequestInventory(sent)
    found = [feature for word in parsed.quoted for feature in inventory.called(word)]
    return ", ".join(map(in_words, found)) or None


def in_words(feature: Feature) -> str:
    nouns = {"field": "field", "items": "item type", "tools": "tool type", "roles": "role"}
    nouns |= {"schema_keywords": "schema keyword"}
    return printable(f"the {nouns.get(feature.category, 'part type')} {feature.name}")


def suspects_in(smallest: Json, profile: Profile, error: ApiError, pointed: Remedies) -> list[tuple[str, Json]]:
    """List what may be at fault in a shrunk request, likeliest first, each with the profile lines that remove it.

    `pointed` are the remedies for what the error names.
    """
    sent = RequestInventory(smallest)
    suspects = sorted((one for one in sent.features if one not in _USUAL), key=lambda one: one.category != "field")
    by_feature = [(in_words(one), without_feature(one, sent, profile)) for one in suspects[::-1]]
    by_feature.sort(key=lambda pair: "drop" not in pair[1])
    named = [
        (next((words for words, overlay in by_feature if overlay == one.overlay), _place(error, smallest)), one.overlay)
        for one in pointed
    ]
    lengths = [
        (f"a long {name}", {"limits": {name: length // 2}})
        for name, length in sent.longest.most_common(1)
        if length > 200
    ]
    found = [(words or "what the error names", overlay) for words, overlay in (*named, *lengths, *by_feature)]
    return [(words, overlay) for words, overlay in found if overlay and all(value != [] for value in overlay.values())]
