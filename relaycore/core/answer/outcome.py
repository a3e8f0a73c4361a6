"""Decide how an attempt's response ends: its token usage, and whether it is an answer or a failure."""

from typing import Literal, NamedTuple

import orjson

from relaycore.core.answer.normalize import is_blank, item_text, with_fields
from relaycore.core.answer.pipeline import AnswerContext
from relaycore.core.answer.required_fields import complete_usage
from relaycore.core.dialects import DecoderNotes
from relaycore.core.repair.rules.answers import CHANGING_ID, ESTIMATED_USAGE, FINAL_OUTPUT
from relaycore.core.wire.errors import ApiError
from relaycore.core.wire.events import ENDINGS, Answer, failure_of
from relaycore.core.wire.item_types import INSTRUCTING_ROLES, OUTPUT_TYPES, is_from_model
from relaycore.core.wire.items import Json, digest, input_items, json_text, object_at
from relaycore.core.wire.usage import estimate_prompt_tokens, estimate_tokens, with_counts, with_extra

FULL_CONTEXT_TOKENS = 10_000_000
"""A token total beyond any context window. Codex decides to compact by the total alone."""

NO_ENDING_NOTICE = (
    "This server has twice closed its answer without saying that it was finished, and has never said so. "
    "Its answers now count as whole, so one that is cut short will not be noticed."
)
_MAX_REMEMBERED = 256


class FinishReasonTracker:
    """Learns whether one model on a Chat server never sends a finish reason, to tell that from a cut stream."""

    def __init__(self) -> None:
        self.sends_none = False
        self._has_sent_one = False
        self._unended: set[str] = set()

    def note_ending(self) -> None:
        self._has_sent_one, self.sends_none = True, False

    def note_missing_reason(self, request: Json) -> None:
        """Record a text answer that ended with no finish reason. Two for one request show that none is ever sent."""
        if self._has_sent_one or self.sends_none:
            return
        # A client's retry may also hold what the model wrote before the failure.
        asked = next((item for item in reversed(input_items(request)) if not is_from_model(item)), None)
        key = digest(json_text([request.get("prompt_cache_key"), asked]))
        self.sends_none = key in self._unended
        if len(self._unended) >= _MAX_REMEMBERED:
            self._unended.clear()
        self._unended.add(key)


type FailureKind = Literal["reported", "cut", "broken", "empty", "no_summary"]

_IDENTITY = ("type", "id", "call_id", "name", "namespace", "encrypted_function_args")


class AnswerFailure(NamedTuple):
    kind: FailureKind
    error: ApiError


class ResponseBuilder:
    """Builds an attempt's final response, and decides whether it is an answer or a failure."""

    def __init__(self, context: AnswerContext, compaction_threshold: int | None, notes: DecoderNotes) -> None:
        self._context, self._client, self._notes = context, context.client, notes
        self._compaction_threshold = compaction_threshold
        self.answer = Answer(items=context.client.items)
        self.failure: AnswerFailure | None = None
        self.ending: Json | None = None
        """The terminal event to send. It is None if the relay itself found the failure."""
        self.model = ""
        self.upstream_ids: set[str] = set()
        self.extra_usage: Json | None = None
        """The usage of a confirmation request. It stays out of `answer`, whose usage measures the prompt."""

    def with_extra_usage(self, response: Json) -> Json:
        if not self.extra_usage:
            return response
        return response | {"usage": with_extra(response.get("usage") or with_counts({}), self.extra_usage)}

    def note(self, response: Json) -> None:
        """Record the model and the id that a response names."""
        self.model = str(response.get("model") or self.model)
        if response.get("id"):
            self.upstream_ids.add(response["id"])
            if len(self.upstream_ids) > 1:
                self._context.need(CHANGING_ID)

    def opened(self, opening: Json) -> Json:
        """Record an opening event, and return it as the client should get it."""
        response = opening["response"]
        self.note(response)
        response = {**response, "output": []} if response.get("output") else response
        if self._context.fills_defaults:
            response = self._client.completed({**response, "status": response.get("status") or "in_progress"})
        self.answer.response = self.answer.response or self._client.with_client_id(response)
        return with_fields(opening, {"response": response})

    def end(self, ending: Json, streamed: list[Json], unfinished: list[str]) -> None:
        """End the response. `streamed` has the items before any stage, and `unfinished` names withheld calls."""
        status, items = ENDINGS[ending["type"]], self.answer.items
        response = self.answer.response = self._final_response(ending["response"], status)
        output = response.get("output") or []
        may_change = _have_same_items(output, streamed) or self._context.use(FINAL_OUTPUT)
        if may_change and (self._context.fills_defaults or not output or not _have_same_items(output, items)):
            response["output"] = items
        if unfinished and status == "completed":
            self.fail("cut", f"the upstream's answer holds an unfinished call of {', '.join(unfinished)}")
        elif status == "completed" and not any(map(self._is_answer, items)) and not self._may_be_empty():
            self._fail_as_empty()
        else:
            self._context.warnings += [f"an unfinished call of {name} was left out" for name in unfinished]
            self._count_tokens()
            self._set_ending(with_fields(ending, {"response": self.with_extra_usage(self.answer.response)}))
            self.answer.ending = status

    def report(self, error: ApiError, ending: Json) -> None:
        """End with the upstream's own error. `ending` is its `response.failed` event, if it sent one."""
        given = ending.get("response") or {}
        self.note(given)
        response = self.answer.response = self._final_response(given, "failed")
        code = "server_error" if error.code in ("", "error") else error.code
        failure = failure_of({**response, "output": self.answer.items}, error.message, code)
        if isinstance(given.get("error"), dict):
            failure["response"]["error"] = given["error"] | failure["response"]["error"]
        self._record_failure(AnswerFailure("reported", error))
        self._set_ending(with_fields(ending, failure))

    def fail(self, kind: FailureKind, reason: str) -> None:
        self._record_failure(AnswerFailure(kind, ApiError("server_error", f"relaycore: {reason}")))

    def _set_ending(self, ending: Json) -> None:
        orjson.dumps(ending)  # An unserializable event must fail here, where the error is still caught.
        self.ending = ending

    def _final_response(self, given: Json, status: str) -> Json:
        response = {**self.answer.response, **given} if self._context.is_synthesized or not given.get("id") else given
        response = self._client.with_client_id({**response, "status": status})
        if response.get("usage") is not None:
            response["usage"] = with_counts(object_at(response, "usage"))
        return self._client.completed(response) if self._context.fills_defaults or not given else response

    def _may_be_empty(self) -> bool:
        if self._context.repaired.summary:
            return False
        if self._notes.ends_turn and not self._notes.notices and _ends_in_result(self._client.request):
            return not any(item_text(item).strip() for item in self.answer.items)
        # OpenAI sometimes returns an empty answer, and a non-streaming client can handle that itself.
        return not (self._context.fills_defaults or self._client.request.get("stream"))

    def _is_answer(self, item: Json) -> bool:
        if item["type"] == "message":  # GPT may end a turn with an empty message.
            return self._context.profile.reads_ciphertext or not is_blank(item)
        return bool(item["type"] != "reasoning")

    def _count_tokens(self) -> None:
        usage = self.answer.response.get("usage") or with_counts({})
        if not usage["input_tokens"] and self._context.use(ESTIMATED_USAGE):
            prompt = estimate_prompt_tokens(self._context.repaired.content)
            written = sum(len(item_text(item).encode()) for item in self.answer.items)
            counts = {"input_tokens": prompt, "output_tokens": usage["output_tokens"] or estimate_tokens(written)}
            usage = complete_usage(usage | counts | {"total_tokens": max(usage["total_tokens"], sum(counts.values()))})
            self.answer.response["usage"], self.answer.is_estimated = usage, True
        if self._compaction_threshold and usage["input_tokens"] >= self._compaction_threshold:
            usage["total_tokens"] = FULL_CONTEXT_TOKENS

    def _fail_as_empty(self) -> None:
        if self._context.repaired.summary:
            self.fail("no_summary", "the model wrote no summary")
        elif any(item["type"] == "reasoning" for item in self.answer.items):
            self._context.warnings.append("the model thought, but gave no answer")
            self.fail("empty", "the model thought, but gave no answer")
        else:
            self.fail("empty", ". ".join(["the upstream's answer is empty", *self._notes.notices]))

    def _record_failure(self, failure: AnswerFailure) -> None:
        answer, error, self.failure = self.answer, failure.error, failure
        if not self._client.has_output:
            answer.items.clear()
        answer.ending, answer.error = "failed", error
        answer.response = failure_of(answer.response, error.message, error.code)["response"]


def _ends_in_result(request: Json) -> bool:
    """Whether the request ends in a tool's result, apart from instructions that Codex adds after it."""
    items = (item for item in reversed(input_items(request)) if item.get("role") not in INSTRUCTING_ROLES)
    return next(items, {}).get("type") in OUTPUT_TYPES


def _have_same_items(output: list[Json], items: list[Json]) -> bool:
    """Whether two lists hold the same items, ignoring order, ciphertext and metadata."""

    def identity(item: Json) -> str:
        return repr([*(item.get(name) for name in _IDENTITY), item_text(item)])

    return sorted(map(identity, output)) == sorted(map(identity, items))
