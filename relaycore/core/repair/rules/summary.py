"""Requests for a summary, which Codex sends to compact a thread.

One that keeps the tools and the history reuses the cached prompt, but the model may call a tool instead. With calls
in the history and no tools it writes calls as text. A plain transcript invites neither, at the price of the cache.
"""

from relaycore.core.repair.compaction import TRANSCRIPT, summary_wanted
from relaycore.core.repair.examples import example
from relaycore.core.repair.rule import Rule
from relaycore.core.wire.incremental import HistoryIndex
from relaycore.core.wire.item_types import TRIGGER
from relaycore.core.wire.items import Json, message, without
from relaycore.profiles import Profile
from relaycore.profiles.layers import with_remedy

_PROMPT = (
    "The conversation above is about to be replaced by your summary of it, and the work will continue from that "
    "summary alone. Write it now: the user's goals and constraints, what has been done and learned (exact paths, "
    "names, values and errors), and what is left to do. Answer in prose. No tools are available."
)


def profile_for_summary(body: Json, history_index: HistoryIndex, profile: Profile) -> Profile:
    """Switch to a transcript for a summary request without tools, which cannot reuse the cached prompt anyway."""
    if not SummaryRequest.is_on(profile) or body.get("tools") or not summary_wanted(body, history_index.items):
        return profile
    return profile if history_index.positions_of("additional_tools") else with_remedy(profile, TRANSCRIPT)


class SummaryRequest(Rule, when=lambda profile: not profile.accepts("items", TRIGGER)):
    fix = "A request for a summary is put in words after the history, with its tools kept, or goes as a transcript."
    effect, evidence = "dropped", "converter, live"
    symptoms = {
        "no summary": "200, but with no summary, or with tool-call markup for one",
        "refused": f"<start>type<a>{TRIGGER}<rest>",
    }
    implies = {"refuses": {"items": [TRIGGER]}}
    example = example("U R C1 O1", {"type": TRIGGER})
    item_types = (TRIGGER,)

    def repair_request(self, body: Json) -> Json:
        self.run.summary = summary_wanted(body, self.run.items)
        return body

    def repair_item(self, item: Json) -> None:
        return None

    def repair_final_request(self, body: Json) -> Json:
        if not self.run.summary:
            return body
        asked = body
        if not self.profile.reads_calls:
            asked = without(asked, "tools", "tool_choice", "parallel_tool_calls", "text")
        if self.run.summary == "compaction":
            asked = {**asked, "input": [*asked["input"], self.run.repair_inserted(message("user", _PROMPT))]}
        if asked != body:
            self.note(at=len(self.run.items) - 1)
        return asked


class TriggerLast(Rule, when=lambda profile: profile.accepts("items", TRIGGER)):
    fix = "`compaction_trigger` moves to the end."
    effect, evidence = "rejected", "reports"
    symptoms = {"not last": "<start>compaction_trigger must be the last input item"}
    example = example("U", {"type": TRIGGER}, "U", profile="openai")
    item_types = (TRIGGER,)

    def repair_item(self, item: Json) -> None:
        """Remove the trigger. `repair_final_request` appends it again, after any results that pairing adds."""
        if self.run.position != len(self.run.items) - 1:
            self.note()

    def repair_final_request(self, body: Json) -> Json:
        triggers = self.run.history_index.positions_of(TRIGGER)
        if not triggers or body["input"] is self.run.items:
            return body
        return {**body, "input": [*body["input"], self.run.items[triggers[-1]]]}
