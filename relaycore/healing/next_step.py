"""Which remedies the next attempt should have, given the refusals so far."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from relaycore.healing.clues import clues_in, wording_of
from relaycore.healing.fallbacks import SHORT_TRANSCRIPT, fallbacks
from relaycore.healing.features import inventory_of
from relaycore.healing.pointed import pointed_remedies
from relaycore.healing.remedy import Remedy
from relaycore.profiles import Profile
from relaycore.repair.rules.sizes import text_bytes
from relaycore.repair.rules.summary import TRANSCRIPT
from relaycore.wire.errors import ApiError
from relaycore.wire.items import Json, input_items

MAX_ATTEMPTS = 8
AS_TRANSCRIPT = Remedy(TRANSCRIPT, "turn", "the summary from a transcript")

_WRONG_GUESSES = 2
_HALVINGS = 4

type Remedies = tuple[Remedy, ...]


class Refused(NamedTuple):
    remedies: Remedies
    profile: Profile
    body: Json
    """As it was sent."""
    size: int
    status: int
    error: ApiError


def next_remedies(refusals: Sequence[Refused], accepted: Json | None, room: int) -> Iterator[Remedies]:
    """Candidates in order of least loss; the first that changes the request is the one to send.

    `accepted` is the thread's last accepted request, and `room` the number of attempts that are left.
    """
    last = refusals[-1]
    same = list(takewhile(lambda one: wording_of(one.error) == wording_of(last.error), reversed(refusals)))[::-1]
    # A guess that changed nothing in the error is taken back. A limit stays, since a lower one may still be needed.
    guesses = [one.remedies[-1] for one in same[1:] if one.remedies and not one.remedies[-1].fallback]
    kept = tuple(one for one in last.remedies if one not in guesses or "limits" in one.overlay)
    base = next((one for one in reversed(refusals) if one.remedies == kept), last)
    sent, clues = inventory_of(base.body), clues_in(last.error, base.body)
    done = {remedy.fallback for remedy in last.remedies if remedy.fallback and remedy.scope == "thread"}

    tried = [remedy for one in same for remedy in one.remedies]
    pointed = [one for one in pointed_remedies(clues, sent, base.profile, base.size, last.status) if one not in tried]
    wrong = sum("limits" not in one.overlay for one in guesses)
    is_guessing = wrong < _WRONG_GUESSES and len(guesses) < _HALVINGS and not (done and len(same) > 1)
    if room > 2 and is_guessing:
        yield from ((*kept, remedy) for remedy in pointed)
    # The last attempts must not be spent on one fault each.
    # Nothing has shown those limits to be real, so other threads must not learn them.
    unproven = tuple(one._replace(scope="thread") if one in guesses else one for one in kept)
    remedies = (*unproven, *pointed[:1]) if is_guessing else unproven
    for fallback in fallbacks(sent, inventory_of(accepted) if accepted else None, base.profile, done, room):
        if fallback.fallback == SHORT_TRANSCRIPT:
            remedies = tuple(one for one in remedies if not one.fallback or one.scope == "turn")
        remedies = (*remedies, fallback)
        yield remedies


def shorter_for_a_summary(refusals: Sequence[Refused], client_items: list[Json]) -> Iterator[Remedies]:
    """A compaction that overflows would leave the thread with no way out."""
    last = refusals[-1]
    tokens = sorted(amount for amount in clues_in(last.error, last.body).amounts if amount >= 100)
    is_stated = len(refusals) == 1 and len(tokens) > 1
    share = min(0.9 * tokens[0] / tokens[-1], 0.9) if is_stated else 0.5
    size = last.profile.limits.history_bytes or max(text_bytes(client_items), text_bytes(input_items(last.body)))
    for factor in (share, share / 2, share / 4):
        yield *last.remedies, Remedy({"limits": {"history_bytes": max(1, int(size * factor))}}, "turn")
    yield *last.remedies, AS_TRANSCRIPT
