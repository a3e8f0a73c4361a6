"""The stages that an answer goes through, in order."""

from relaycore.answer.assembly import Assembly
from relaycore.answer.ledger import Ledger
from relaycore.answer.mends import Mends
from relaycore.answer.one_summary import OneSummary
from relaycore.answer.restore import RestoreCalls
from relaycore.answer.stage import Stage
from relaycore.repair import Repaired


def stages_for(
    repaired: Repaired, mends: Mends, ledger: Ledger, assembly: Assembly, recovers_dsml: bool
) -> list[Stage]:
    if repaired.summary:
        return [OneSummary(repaired.summary, not repaired.body.get("tools"), ledger.new_id)]
    return [RestoreCalls(repaired.names)] if mends.profile.lowers_tools else []
