"""Whether an upstream would refuse a thread's next turn from plain Codex."""

from relaycore.profiles.refusals import Cause, cause_of
from relaycore.repair import Target, repair
from relaycore.sources.codex_request import ThreadRequest
from relaycore.sources.rollout import Rollout
from relaycore.wire.items import message

RELAY_ONLY = "relay-only-model"
_LASTING_CAUSES = (Cause.MODERATION, Cause.CIPHERTEXT, Cause.OVERFLOW)


def reasons_to_refuse(rollout: Rollout, target: Target, is_own_model: bool) -> list[str]:
    """The names of the rules that it breaks, and the cause of a last error that would come again."""
    body, state = ThreadRequest(rollout).body(target.model), rollout.state
    items = [*body["input"], message("user", "Go on.")]
    if not is_own_model:
        body["reasoning"] = {}
    changes = repair({**body, "input": items}, target).changes
    reasons = [change.rule.name for change in changes if change.effect == "rejected"]
    if is_own_model and target.model != state.model:
        reasons.insert(0, RELAY_ONLY)
    # Codex compacts by itself after an overflow that it recognises.
    if is_own_model and state.error and state.error.code != "context_length_exceeded":
        cause = cause_of(target.profile, state.status, state.error)
        reasons += [cause.name.lower()] * (cause in _LASTING_CAUSES)
    return list(dict.fromkeys(reasons))
