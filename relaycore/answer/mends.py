"""The count of an attempt's mends, and the profile's say in them."""

from collections import Counter

from relaycore.profiles import Profile
from relaycore.repair.rules.answers import CHANGING_ID, FINAL_OUTPUT, MISSING_EVENT, Mend
from relaycore.wire.sse import BrokenStream


class Mends:
    def __init__(self, profile: Profile, is_lean: bool = False) -> None:
        self.profile = profile
        self.counts: Counter[str] = Counter()
        self.warnings: list[str] = []
        self.is_lean = is_lean
        """The events were made from a document or by a decoder, so what they leave out is nobody's fault."""

    def use(self, mend: Mend) -> bool:
        """Whether to make it."""
        if self.is_lean and mend in (MISSING_EVENT, CHANGING_ID, FINAL_OUTPUT):
            return True
        if is_on := mend.is_on(self.profile):
            self.counts[mend.name] += 1
        return is_on

    def need(self, mend: Mend) -> None:
        """For a mend without which the stream cannot go on."""
        if not self.use(mend):
            raise BrokenStream(f"it needs the rule {mend.name}, which the profile ignores")
