"""What kind of refusal an error is, in wordings that no profile lists."""

import json

import pytest

from relaycore.profiles.refusals import Cause, cause_of
from relaycore.wire.errors import read_error
from tests.build import target_for

WORDINGS = {
    Cause.MODERATION: [
        "The response was filtered due to the prompt triggering a content management policy.",
        "The request was rejected because it was considered high risk",
        "input new_sensitive (1026)",
        "This request has been blocked by our guardrails",
        "Prompt was blocked due to SAFETY",
        "Error code: 400 - {'error': {'message': 'Content Exists Risk'}}",
        "内容不合规",
    ],
    Cause.OVERFLOW: [
        "Input is too long for requested model.",
        "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
        "invalid params, context window exceeds limit (2013)",
        "输入长度超过模型上下文长度限制",
    ],
    Cause.ACCOUNT: ["Your credit balance is too low.", "Arrearage", "用户额度不足"],
    Cause.REQUEST: [
        "Unknown parameter: 'safety_identifier'.",
        "Invalid schema for function 'content_filter': bad",
        "Invalid schema for function 'set_rate_limit': bad",
        "Invalid value for 'input[2].content': 'please explain the usage policy'",
        "input.3.phase Extra inputs are not permitted [input_value='insufficient balance', input_type=str]",
    ],
}


@pytest.mark.parametrize("cause, words", [(cause, words) for cause in WORDINGS for words in WORDINGS[cause]])
def test_the_cause_is_read_from_the_words(cause, words):
    direct = {"error": {"message": words}}
    quoted = {"error": {"message": "Provider returned error", "metadata": {"raw": json.dumps(direct)}}}
    errors = [read_error(json.dumps(body).encode()) for body in (direct, [direct], quoted)]
    assert [cause_of(target_for("generic").profile, 400, error) for error in errors] == [cause] * 3


def test_a_profile_adds_wordings_of_its_own():
    error = read_error(b"E4711")
    profiles = [target_for("generic", **more).profile for more in ({}, {"errors": {"moderation": ["^E47"]}})]
    assert [cause_of(profile, 400, error) for profile in profiles] == [Cause.REQUEST, Cause.MODERATION]
