"""What to tell the user about an error that no rule accounts for, and the commands to suggest."""

from typing import NamedTuple

from relaycore import shell
from relaycore.core.answer.receipt import advice_on_context
from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.item_types import INSTRUCTING_ROLES, may_be_from_model
from relaycore.core.wire.items import Json, input_items, json_text
from relaycore.core.wire.usage import BYTES_PER_TOKEN
from relaycore.profiles import Profile
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.healing.overflow import TokenCounts


class CommandLines(NamedTuple):
    """Writes the commands that advice names, ready to be pasted."""

    settings: tuple[str, ...] = ()
    """The flags that give a command the same settings."""
    source: tuple[str, ...] = ("FILE",)
    """The arguments that name the request."""
    thread: str = ""
    """The request's thread, if Codex has it."""
    needed_to_send: str = ""
    """What must hold before a command can send to the request's channel, if it cannot now."""

    def for_sending(self, command: str, *more: str) -> str:
        return self.for_request(command, *more) + (f", once {self.needed_to_send}," if self.needed_to_send else "")

    def for_request(self, command: str, *more: str) -> str:
        return self.plain(command, *self.source, *more)

    def for_thread(self, command: str, *more: str) -> str:
        return self.plain(command, self.thread, *more)

    def plain(self, *words: str) -> str:
        return f"`{shell.join(['relaycore', *words, *self.settings])}`"

    def through_the_relay(self) -> str:
        copy = f", or make a copy: {self.for_thread('rescue')}" if self.thread else ""
        return f"Go on through the relay, which repairs this{copy}."


type Advice = tuple[str, str]
"""What is known of an error, and the next step."""


def advice_on_overflow(
    request: Json, counts: TokenCounts, is_compaction: bool, profile: Profile, commands: CommandLines
) -> Advice:
    """Return the advice for a prompt that is too large. Compaction helps only if it can remove enough."""
    sizes = f" of {counts.window:,} tokens" if counts.window else ""
    sizes += f" (it has {counts.prompt:,})" if counts.window and counts.prompt else ""
    enlarge = advice_on_context(profile, counts.prompt or len(json_text(request).encode()) // BYTES_PER_TOKEN)
    items = input_items(request)
    if not (request.get("previous_response_id") or any(map(may_be_from_model, items))):
        return f"The first message, with its instructions and tools, exceeds the model's context{sizes}.", enlarge
    fixed = {**request, "input": [item for item in items if item.get("role") in INSTRUCTING_ROLES]}
    fixed["input"] += [item for item in items if item.get("type") == "additional_tools"]
    share = len(json_text(fixed)) / len(json_text(request))
    if counts.window and counts.prompt and counts.prompt * share > counts.window:
        return f"The instructions and tools alone exceed the model's context{sizes}.", enlarge
    verdict = f"The history is longer than the model's context{sizes}"
    rescue = f"{commands.for_thread('rescue')} makes a shorter copy of the thread." if commands.thread else ""
    if is_compaction:
        return f"{verdict}, even for a summary.", rescue or enlarge
    return f"{verdict}.", "Compact it, with /compact in Codex." + (rescue and f" If that fails, {rescue}")


def advice_on(status: int, error: ApiError, cause: Cause, commands: CommandLines) -> Advice:
    """Return what is known of an error that no rule accounts for, and what to do next."""
    minimize = commands.for_sending("minimize", "-o", "small.json")
    check = f"{commands.plain('doctor')} checks the channels, their keys and their models."
    again = f"Try again; {commands.for_sending('replay')} sends this very request."
    if cause is Cause.MODERATION:
        verdict = "The upstream's moderation refused it, so it is not tried again."
        rescue = f", and {commands.for_thread('rescue', '--without', 'N')} goes on without their item"
        next_step = f"{minimize} finds the words{rescue if commands.thread else ''}."
        return f"{verdict} What set it off is likely among the new items.", next_step
    if "supported API model names" in error.message:
        next_step = f"Give its route another one. {commands.plain('models')} lists the routes' models."
        return "The upstream has no such model.", next_step
    if cause is Cause.OVERFLOW:
        return "The request is longer than the model's context.", ""
    if cause is Cause.CIPHERTEXT:
        verdict = "Another account encrypted part of the history; the relay retries without it."
        return verdict, commands.through_the_relay()
    if error.code == "previous_response_not_found":
        next_step = "Send the whole history in place of previous_response_id."
        return "The upstream does not know this response id.", next_step
    if error.code == "relay_refused":
        next_step = f"Correct what the error names. {commands.for_request('show', '--client')} prints the request."
        return "The relay refused this request itself.", next_step
    if status in (403, 429) or cause in (Cause.KEY, Cause.ACCOUNT):
        return "The channel's key, balance or quota is at fault, not the request.", check
    if status == 404:
        return "The upstream does not know this path or model: check the channel's url and the route.", check
    if cause is Cause.BUSY or (status >= 500 and cause is not Cause.REQUEST):
        return "The upstream was unavailable, whatever the request.", again
    if error.code == "interrupted":
        return "The connection or the stream broke; nothing in the request was rejected.", again
    return "No known rule accounts for this error.", f"{minimize} finds what causes it."
