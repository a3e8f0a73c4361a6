"""Whether an upstream would refuse a thread's next turn from plain Codex."""

import time
from collections.abc import Iterator
from pathlib import Path

from relaycore.config.settings import Settings
from relaycore.core.repair import Target, repair
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import Json, message
from relaycore.core.wire.limits import MIB
from relaycore.debug.rescue.upstream import ProviderResolver
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.exchange import UnreadableSource
from relaycore.debug.sources.rollout import Rollout
from relaycore.debug.sources.threads import CodexThread, list_threads
from relaycore.proxy.healing.classify import Cause, cause_of

_LASTING_CAUSES = (Cause.MODERATION, Cause.CIPHERTEXT, Cause.OVERFLOW)
_REFUSALS = (Cause.REQUEST, Cause.NO_ENDPOINT, Cause.OTHER)
# Judging a thread means reading all of it, which for thousands takes longer than a list should.
_SECONDS = 0.9
_NEWEST, _BYTES_ALWAYS_JUDGED = 50, 2 * MIB
_MAX_JUDGED_BYTES, _COMPRESSION_RATIO = 32 * MIB, 8


def judged_threads(
    settings: Settings, home: Path, model: str | None = None, judge_all: bool = False
) -> tuple[list[CodexThread], dict[str, Json]]:
    """Return all threads, and by id the verdicts that there was time for."""
    deadline = time.monotonic() + _SECONDS
    found, upstreams = list_threads(home), ProviderResolver(settings, home)
    chosen = found if judge_all else _in_time(found, deadline)
    return found, {one.id: _verdict(one, upstreams, model) for one in chosen}


def _in_time(found: list[CodexThread], deadline: float) -> Iterator[CodexThread]:
    """Yield threads until the deadline: the newest first, and failed ones before others. The first few always pass."""
    newest, older = (sorted(part, key=lambda one: not one.error) for part in (found[:_NEWEST], found[_NEWEST:]))
    total = 0
    for rank, thread in enumerate(newest + older):
        size = thread.size * (_COMPRESSION_RATIO if thread.file.endswith(".zst") else 1)
        if size <= _MAX_JUDGED_BYTES:
            total += size
            if time.monotonic() > deadline and (rank >= _NEWEST or total > _BYTES_ALWAYS_JUDGED):
                return
            yield thread


def _verdict(thread: CodexThread, upstreams: ProviderResolver, model: str | None) -> Json:
    try:
        rollout = Rollout(Path(thread.file))
        state = rollout.state
        thread.model, thread.error = state.model or thread.model, state.error.message if state.error else ""
        state.model = thread.model
        if not (model or thread.model):
            return {}
        is_own_model = model in (None, thread.model)
        target = upstreams.target(model or thread.model, thread.provider if is_own_model else "")
        reasons = _reasons_to_refuse(rollout, target, is_own_model)
    except (UnreadableSource, OSError, RelayError) as error:
        return {"unreadable": str(error)}
    return {"refused": bool(reasons), "reasons": reasons}


def _reasons_to_refuse(rollout: Rollout, target: Target, is_own_model: bool) -> list[str]:
    """Return the names of the rules that the thread breaks, and the cause of its last error if that would recur."""
    body, state = ThreadRequest(rollout).body(target.model), rollout.state
    items = [*body["input"], message("user", "Go on.")]
    if not is_own_model:
        body["reasoning"] = {}
    changes = repair({**body, "input": items}, target).changes
    reasons = [change.rule.name for change in changes if change.effect == "rejected"]
    if is_own_model and target.model != state.model:
        reasons.insert(0, "relay-only-model")
    # Codex compacts by itself after an overflow that it recognises.
    if is_own_model and state.error and state.error.code != "context_length_exceeded":
        cause = cause_of(target.profile, state.status, state.error)
        is_refusal = cause in _REFUSALS or (cause is Cause.SERVER_ERROR and 400 <= state.status < 500)
        if cause in _LASTING_CAUSES:
            reasons.append(cause.name.lower())
        elif is_refusal and not reasons:
            reasons.append("unknown-refusal")
    return list(dict.fromkeys(reasons))
