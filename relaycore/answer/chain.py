"""The transforms that an answer goes through, in order."""

from relaycore.answer.endings import CheckEnding, LateItems
from relaycore.answer.leaks import RecoverLeaks
from relaycore.answer.required import FillRequired
from relaycore.answer.summary import OneSummary
from relaycore.answer.tool_names import RestoreNames
from relaycore.answer.transform import Transform
from relaycore.profiles import Profile
from relaycore.profiles.refusals import Cause, cause_of
from relaycore.repair import Repaired
from relaycore.wire.items import Json


class Chain:
    def __init__(
        self, request: Json, repaired: Repaired, profile: Profile, recovers_dsml: bool, unique: str = "", now: int = 0
    ) -> None:
        """`unique` and `now` go into the ids and times that an upstream leaves out."""
        self.warnings: list[str] = []
        self.recovered_calls: list[Json] = []
        self.transforms: list[Transform] = [LateItems()]
        if not profile.complete_answers:
            self.transforms.append(FillRequired(request, unique, now))
        if repaired.summary:
            self.transforms.append(OneSummary(repaired.summary, is_last_try=not repaired.body.get("tools")))
        else:
            self.transforms += [RestoreNames(repaired.names)] * profile.lowers_tools
        if profile.leaks_dsml and not repaired.summary:
            leaks = RecoverLeaks(repaired.names, recovers_dsml, self.warnings)
            self.recovered_calls = leaks.recovered
            self.transforms.append(leaks)
        self.transforms.append(
            CheckEnding(
                lambda error: cause_of(profile, 200, error) is Cause.OVERFLOW, self.warnings, profile.complete_answers
            )
        )
