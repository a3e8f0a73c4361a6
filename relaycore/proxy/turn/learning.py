"""What a turn leaves for the next: lessons, refused ciphertexts, and its place in the session log."""

import time
from concurrent.futures import Future

from relaycore.config.routing.keys import Keys
from relaycore.core.wire.incremental import first_difference
from relaycore.core.wire.safe_words import safe_error
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.healing.lessons import AcceptedRequest, LessonStore, LessonUpdater
from relaycore.proxy.history.store import HistoryRecord, HistoryStore
from relaycore.proxy.turn.attempt import Attempt
from relaycore.proxy.turn.experiments import sample_for
from relaycore.proxy.turn.planner import Plan
from relaycore.proxy.turn.policy import ControlResult
from relaycore.proxy.turn.threads import ThreadStore
from relaycore.proxy.turn.turn import Turn
from relaycore.records.journal import UNCACHED_TOKENS


class TurnLearner:
    """Stores what a turn's answer or refusal has shown."""

    def __init__(self, keys: Keys, history: HistoryStore, threads: ThreadStore, lessons: LessonStore | None) -> None:
        """`lessons` is None if healing is off."""
        self._keys, self._history, self._threads, self._lessons = keys, history, threads, lessons

    def learn_from_refusal(self, turn: Turn) -> None:
        attempt = turn.attempts[-1]
        plan, verdict = attempt.plan, attempt.verdict
        if not verdict:
            return
        if verdict.cause is Cause.KEY:
            self._keys.forget(plan.destination.channel)
        if self._lessons and (window := verdict.token_counts.window):
            configured = plan.configured_profile.context
            _learner(plan, self._lessons).learn_window(window, _safe_words(turn, attempt), configured)

    def learn_from_answer(self, turn: Turn) -> None:
        attempt = turn.attempts[-1]
        plan, cache = attempt.plan, attempt.plan.cache
        _note_acceptance(turn, attempt)
        if plan.remedies:
            turn.warnings.append(f"healed in {len(turn.attempts)} attempts, by: {'; '.join(map(str, plan.remedies))}")
        suspected, cache.suspected = cache.suspected, frozenset()
        for remedy in (one for one in plan.remedies if one.refused_ciphertexts):
            # Trust that the upstream cannot decrypt its own ciphertext only after it has refused it in two turns.
            if remedy.fallback and not suspected & remedy.refused_ciphertexts:
                cache.suspected = remedy.refused_ciphertexts
            else:
                self._threads.note_refused(plan.recalled.thread, plan.credential.account, remedy.refused_ciphertexts)
        if self._lessons:
            _update_lessons(turn, self._lessons)

    def log(self, turn: Turn) -> Future[None] | None:
        """Put the turn into the session log. Return the write if the client may come back with the response's id."""
        attempt = turn.attempts[-1]
        plan, answer = attempt.plan, attempt.answer
        if not (answer.id and answer.id.isprintable()):
            return None
        body, account, recalled = plan.request.body, plan.credential.account, plan.recalled
        is_kept = plan.target.profile.stores_responses and plan.repaired.body.get("store") is not False
        # Codex names its thread, stores nothing and sends its whole history. Any other client may use the ids.
        uses_ids = not (turn.client.thread and body.get("store") is False and not body.get("previous_response_id"))
        entry = HistoryRecord(
            owner=turn.owner,
            recalled=recalled,
            answer=answer,
            destination=plan.destination,
            account=account,
            is_resolvable=is_kept and answer.response.get("store") is not False and attempt.reader.has_upstream_id,
            refused=self._threads.refused_ciphertexts(recalled.thread, account),
            redactor=turn.redactor,
            uses_ids=uses_ids,
            detour=turn.detour,
        )
        write = self._history.record(entry, plan.cache.recall)
        if not uses_ids:
            return None
        self._threads.response_channels[turn.owner, answer.id] = plan.destination.channel
        return write


def _update_lessons(turn: Turn, lessons: LessonStore) -> None:
    attempt = turn.attempts[-1]
    plan, learner = attempt.plan, _learner(attempt.plan, lessons)
    channel, profile = plan.destination.channel, plan.target.profile
    if profile.api == "responses" and (plan.endpoint or profile.url is None):
        lessons.note_answer(channel, plan.endpoint)
    if not turn.is_edited and lessons.about(plan.destination, plan.lessons.key):
        input_tokens = attempt.answer.tokens()[0]
        learner.end_disproved(AcceptedRequest(plan.repaired.body, profile, plan.endpoint, _size(plan), input_tokens))
    learner.settle_guesses(plan.remedies)
    for remedy in plan.remedies:
        refused = turn.refusal_before(remedy)
        sample = sample_for(remedy, refused.plan)
        is_proven = not sample or turn.control_result(refused, sample.kind) is ControlResult.REFUSED_ALIKE
        learner.learn(remedy, _safe_words(turn, refused), _size(refused.plan), is_proven)


def _note_acceptance(turn: Turn, attempt: Attempt) -> None:
    cache, sent = attempt.plan.cache, attempt.plan.repaired.body
    input_tokens, cached_tokens, _ = attempt.answer.tokens()
    is_miss = cached_tokens + UNCACHED_TOKENS < min(cache.input_tokens, input_tokens)
    if cache.accepted and is_miss and not attempt.answer.is_estimated:
        found = first_difference(cache.accepted, sent)
        cause = found.cause if found else "upstream"
        turn.cache_break = "healing" if attempt.plan.remedies and found else cause
    if not attempt.answer.is_estimated:
        addressee = str(attempt.plan.destination), attempt.plan.credential.account
        is_broken = turn.cache_break != "upstream"
        cache.misses.note(addressee, attempt.timing.start, input_tokens, cached_tokens, is_broken)
    cache.accepted, cache.accepted_at, cache.input_tokens = sent, time.time(), input_tokens


def _learner(plan: Plan, lessons: LessonStore) -> LessonUpdater:
    return LessonUpdater(lessons, plan.destination, plan.recalled.thread, plan.request.body, plan.lessons)


def _size(plan: Plan) -> int:
    return plan.request.size if plan.content is None else len(plan.content)


def _safe_words(turn: Turn, refused: Attempt) -> str:
    return safe_error(turn.redactor.text(refused.error.message if refused.error else ""), refused.plan.repaired.body)
