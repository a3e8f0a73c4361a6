"""Shrink a failing request to the smallest one with the same error, and find what in it is at fault."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from relaycore.config.routing.credentials import KeyRemover
from relaycore.core.repair import Rule, Target, repair
from relaycore.core.repair.rules.order import MissingOutput, OrphanOutput
from relaycore.core.wire.errors import ApiError, RelayError
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, input_items, json_text, message
from relaycore.debug.tools.explain import change_matching, in_words, place_named_by, problems_in
from relaycore.debug.tools.send import Sender, SendResult
from relaycore.debug.tools.sent import SentRequest
from relaycore.debug.tools.shrinker import SHORTENED, Shrinker, with_text, words_of
from relaycore.debug.tools.transcript import heading_and_text
from relaycore.profiles import Profile
from relaycore.profiles.layers import with_remedy
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.healing.features import Feature, RequestInventory, without_feature
from relaycore.proxy.healing.remedy import Remedies
from relaycore.proxy.turn.attempt import Cut

_VARYING = re.compile(
    r"(?<=\[)\d+(?=\])|(?<=[a-z'][./])\d+\b|(?:(?<=line )|(?<=column )|(?<=index )|(?<=position )|(?<=, ))\d+"
    r"|[Rr]equest[ _][Ii][Dd]\W+[\w-]+|\b\d{4,}\b"
)
_UNPAIRED = (MissingOutput, OrphanOutput)
_GATEWAY_STATUSES = (403, 502, 504)
_USUAL = {Feature("parts", "input_text"), Feature("field", "stream"), Feature("items", "message")}
_REMEDIES_TRIED = 6
_LONGEST_QUOTE = 200
_SHARE_FOR_PROOF = 12
"""One in this many requests of the budget is reserved for testing the search's result."""
BUDGET_SPENT = "the budget is spent"


class SearchStopped(Exception):
    """The budget is spent, or the upstream's failure says nothing about the request."""


class RequestBudget:
    """Sends requests up to a limit, and none twice."""

    def __init__(self, sender: Sender, limit: int) -> None:
        self._sender, self.limit, self.spent = sender, limit, 0
        self._results: dict[int, SendResult] = {}

    def send(self, sent: SentRequest, kept_back: int = 0) -> SendResult:
        if (fingerprint := hash((sent.content, sent.target.profile.api))) not in self._results:
            if self.spent >= self.limit - kept_back:
                raise SearchStopped(BUDGET_SPENT)
            self.spent += 1
            self._results[fingerprint] = self._sender.send(sent, until_output=True)
        result = self._results[fingerprint]
        if result.error and not _depends_on_request(result):
            raise SearchStopped(f"the upstream gave no verdict: {result.status} {result.error.message}")
        return result

    def is_accepted(self, body: Json, target: Target, repairs: bool = True) -> bool:
        with suppress(SearchStopped, RelayError):
            return self.send(SentRequest.foreseen(body, target, repairs)).error is None
        return False


def _depends_on_request(failure: SendResult) -> bool:
    """Whether a failure can guide the search. One of the network, the key, the account or the load cannot."""
    if verdict := failure.verdict:
        is_blocked = failure.status in _GATEWAY_STATUSES and verdict.cause is not Cause.REQUEST
        return not is_blocked and verdict.cause not in (Cause.BUSY, Cause.KEY, Cause.ACCOUNT)
    return isinstance(failure.outcome, Cut) and failure.outcome.kind not in ("connection", "silence")


def _signature(result: SendResult, original: Json) -> tuple[int, str] | None:
    """Return what identifies an error while a request shrinks: its status and text, without indexes and call ids."""
    if result.error is None:
        return None
    call_ids = {item.get("call_id") for item in input_items(original)}
    text = re.sub(r"[\w-]+", lambda word: "#" if word[0] in call_ids else word[0], result.error.message)
    return result.status, _VARYING.sub("#", text)


def _known_faults(body: Json, target: Target) -> set[tuple[type[Rule], str]]:
    """Return the faults for which the rules expect a rejection.

    Shrinking must add none: a call whose output is cut away gives the same error as a misplaced preamble.
    """
    rejected = (change for change in repair(body, target).changes if change.effect == "rejected")
    return {(change.rule, change.detail if change.rule in _UNPAIRED else "") for change in rejected}


@dataclass
class Culprit:
    """What causes a request's error, and what gets past it."""

    description: str | None = None
    remedy: Json | None = None
    """The lines to add to a profile. The smallest request was accepted with them."""
    is_known: bool = False
    """Whether a rule repairs it."""
    places: list[int] = field(default_factory=list)
    """The positions of the items at fault, in the original request."""
    is_only_fault: bool = False
    """Whether the original request was accepted too: with the remedy, or else without the items at `places`."""


@dataclass
class Minimizer:
    """Shrinks a request, and tests each suspect in what is left. It blames none unless a request passes without it."""

    original: Json
    target: Target
    is_raw: bool
    budget: RequestBudget
    failure: SendResult
    """The answer to the smallest request so far."""
    remover: KeyRemover
    notice_for: Callable[[Json], Json]
    """Returns what `rescue --without` puts in an item's place."""
    on_smaller: Callable[[Json], None]

    def __post_init__(self) -> None:
        self.shrinker = Shrinker(self.original, self._still_fails)
        self._faults = _known_faults(self.original, self.target)

    def shrink(self, asks_for_stream: bool) -> None:
        """Leave the smallest request in `shrinker.best`, even if `SearchStopped` is raised."""
        is_too_long = self.failure.verdict and self.failure.verdict.cause is Cause.OVERFLOW
        streamed = {**self.original, "stream": True}
        if asks_for_stream and not self.original.get("stream") and self._still_fails(streamed):
            self.shrinker.best = streamed
        self.shrinker.run(cuts_texts=not is_too_long)

    def fails_alike(self, result: SendResult) -> bool:
        return _signature(result, self.original) == _signature(self.failure, self.original)

    def _still_fails(self, body: Json) -> bool:
        if self.is_raw and not _known_faults(body, self.target) <= self._faults:
            return False
        try:
            sent = SentRequest.foreseen(body, self.target, not self.is_raw)
        except RelayError:  # The upstream's protocol cannot carry what is left.
            return False
        result = self.budget.send(sent, kept_back=self.budget.limit // _SHARE_FOR_PROOF)
        if not self.fails_alike(result):
            return False
        self.failure = result
        self.on_smaller(body)
        return True

    def culprit(self) -> Culprit:
        error = self.failure.error
        assert error
        return self._by_rule(error) or self._by_text() or self._by_remedy(error) or self._by_items() or Culprit()

    def _by_rule(self, error: ApiError) -> Culprit | None:
        smallest = self.shrinker.best
        cause = self.is_raw and change_matching(error.message, problems_in(repair(smallest, self.target).changes))
        if not (cause and self.budget.is_accepted(smallest, self.target)):
            return None
        name, places = cause.rule.name, [] if cause.position is None else [self.shrinker.places[cause.position]]
        is_only_fault = self.budget.is_accepted(self.original, self.target)
        return Culprit(f"what the rule {name} repairs", {"select": [name]}, True, places, is_only_fault)

    def _by_text(self) -> Culprit | None:
        """Blame the words that are left, if a filler of the same length passes in their place."""
        texts, filled = self.shrinker.needed_texts(), self.shrinker.best
        for path, text in texts.items():
            filled = with_text(filled, path, "x" * len(text))
        if not (texts and self.budget.is_accepted(filled, self.target, not self.is_raw)):
            return None
        quoted = (self._quoted(text) + ("" if path[0] == "input" else f" in {path[0]}") for path, text in texts.items())
        description = f"the text {' with '.join(quoted)}"
        # `input` may also be one text, whose path has no index.
        found = {self.shrinker.places[int(path[1]) if path[1:] else 0] for path in texts if path[0] == "input"}
        # The model may have repeated the words, and the search keeps only one of their places.
        words = [[word.strip().casefold() for word in words_of(text)] for text in texts.values()]
        written = (heading_and_text(item).text.casefold() for item in input_items(self.original))
        repeats = [at for at, text in enumerate(written) if any(all(one in text for one in each) for each in words)]
        for places in (sorted(found), sorted({*found, *repeats})):
            if places and self._is_accepted_without(places):
                return Culprit(description, places=places, is_only_fault=True)
        return Culprit(description, places=sorted(found))

    def _quoted(self, text: str) -> str:
        # A piece of a key no longer looks like one, so it is compared with the request that has its keys removed.
        whole = json_text(self.original)
        clean = self.remover.text(whole)
        if any(whole.count(word) > clean.count(word) == 0 for word in map(str.strip, words_of(text))):
            return "of a key"
        shown = self.remover.text(text)
        return json.dumps(shown[:_LONGEST_QUOTE], ensure_ascii=False) + ("..." if len(shown) > _LONGEST_QUOTE else "")

    def _by_remedy(self, error: ApiError) -> Culprit | None:
        smallest, verdict, profile = self.shrinker.best, self.failure.verdict, self.target.profile
        if verdict and verdict.cause is Cause.MODERATION:  # Never look for a way around moderation.
            return None
        sent = SentRequest.foreseen(smallest, self.target, repairs=not self.is_raw)
        suspects = _suspects_in(sent.body, profile, sent.translate_error(error), verdict.remedies if verdict else ())
        if self.is_raw and self.budget.is_accepted(smallest, self.target):  # Repair alone fixes it.
            is_only_fault = self.budget.is_accepted(self.original, self.target)
            return Culprit("something that the relay repairs", is_known=True, is_only_fault=is_only_fault)
        for description, remedy in suspects[:_REMEDIES_TRIED]:
            other = replace(self.target, profile=with_remedy(profile, remedy))
            if self.budget.is_accepted(smallest, other):
                return Culprit(description, remedy, is_only_fault=self.budget.is_accepted(self.original, other))
        return None

    def _by_items(self) -> Culprit | None:
        """Blame the items whose text had to stay. Suspect the model's own last, since they were accepted once."""
        items = input_items(self.shrinker.best)
        worded = [at for at, item in enumerate(items) if heading_and_text(item).text not in ("", *SHORTENED)]
        suspects = [at for at in worded if not is_from_model(items[at])] or worded
        places = [self.shrinker.places[at] for at in suspects]
        if not (self.shrinker.is_finished and places and self._is_accepted_without(places)):
            return None
        return Culprit("this item" if len(places) == 1 else "these items", places=places, is_only_fault=True)

    def _is_accepted_without(self, places: list[int]) -> bool:
        """Send the original request as it would be after `rescue --without` and one more message."""
        items = input_items(self.original)
        kept = [self.notice_for({"type": "message", **item}) if at in places else item for at, item in enumerate(items)]
        return self.budget.is_accepted({**self.original, "input": [*kept, message("user", "Go on.")]}, self.target)


def _suspects_in(smallest: Json, profile: Profile, error: ApiError, pointed: Remedies) -> list[tuple[str, Json]]:
    """List what may be at fault in a shrunk request, likeliest first, each with the profile lines that remove it.

    `pointed` are the remedies for what the error names.
    """
    sent = RequestInventory(smallest)
    suspects = sorted((one for one in sent.features if one not in _USUAL), key=lambda one: one.category != "field")
    by_feature = [(in_words(one), without_feature(one, sent, profile)) for one in suspects[::-1]]
    by_feature.sort(key=lambda pair: "drop" not in pair[1])
    place = place_named_by(error, smallest) or "what the error names"
    found = []
    for remedy in pointed:
        description = next((words for words, overlay in by_feature if overlay == remedy.overlay), place)
        found.append((description, remedy.overlay))
    for name, length in sent.longest.most_common(1):
        if length > 200:
            found.append((f"a long {name}", {"limits": {name: length // 2}}))
    return [(words, overlay) for words, overlay in found + by_feature if overlay and [] not in overlay.values()]
