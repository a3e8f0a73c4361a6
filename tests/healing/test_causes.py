"""What kind of refusal an error is, in phrases that no profile lists."""

import json

import pytest

from relaycore.core.wire.errors import read_error
from relaycore.proxy.healing.classify import Cause, cause_of, classify
from relaycore.proxy.healing.error_text import stated_wait
from tests.build import request, target_for, user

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
        "Range of input length should be [1, 129024]",
        "Prompt 超长",
        "The prompt is too long for this model, please shorten it",
        "prompt too big for this deployment",
        "prompt is too long: 210000 tokens > 200000 maximum",
        "The conversation is longer than this plan allows",
        "Please reduce your message: too many tokens",
    ],
    Cause.ACCOUNT: ["Your credit balance is too low.", "Arrearage", "用户额度不足"],
    Cause.CIPHERTEXT: [
        'litellm.ContentPolicyViolationError: OpenAIException - {"error": {"code": "invalid_encrypted_content", '
        '"message": "It could not be verified."}}'
    ],
    Cause.BUSY: ["Your plan allows at most 3 images per minute", "The request exceeds the size allowed at peak load"],
    Cause.OTHER: ["Model not found: grok-9", "The model `gpt-9` does not exist"],
    Cause.REQUEST: [
        "Request body too large",
        "max_tokens is too large: 64000. This model supports at most 8192 completion tokens.",
        "Too many tools in this request: the maximum is 128",
        "litellm.ContentPolicyViolationError: 400 - {'error': {'message': \"Unknown parameter: 'model'.\"}}",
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
    profile = target_for("generic").profile
    assert [classify(profile, 400, error, {"model": "m"}).likeliest_cause for error in errors] == [cause] * 3


def test_a_profile_adds_wordings_of_its_own():
    error = read_error(b"E4711")
    profiles = [target_for("generic", **more).profile for more in ({}, {"errors": {"moderation": ["^E47"]}})]
    assert [cause_of(profile, 400, error) for profile in profiles] == [Cause.REQUEST, Cause.MODERATION]


@pytest.mark.parametrize(
    "profile, status, fields, headers, cause",
    [
        ("qwen", 429, {"code": "insufficient_quota", "message": "You exceeded your current quota."}, {}, Cause.BUSY),
        ("generic", 429, {"code": "insufficient_quota", "message": "Allocated quota exceeded."}, {}, Cause.BUSY),
        ("openai", 429, {"code": "insufficient_quota", "message": "You exceeded your quota."}, {}, Cause.ACCOUNT),
        ("openrouter", 402, {"message": "This needs more credits."}, {"retry-after": "5"}, Cause.BUSY),
        ("openrouter", 402, {"message": "This needs more credits."}, {}, Cause.ACCOUNT),
        ("kimi", 403, {"message": "You've reached your usage limit for this billing cycle."}, {}, Cause.ACCOUNT),
        ("glm", 429, {"code": "1308", "message": "..."}, {}, Cause.ACCOUNT),
        ("glm", 429, {"code": 1310, "message": "Weekly/Monthly Limit Exhausted."}, {}, Cause.ACCOUNT),
        ("glm", 429, {"code": "1302", "message": "您当前使用该API的并发数过高"}, {}, Cause.BUSY),
        ("minimax", 500, {"message": "something (2056)"}, {}, Cause.ACCOUNT),
        ("xai", 429, {"message": "Your team has used all available credits."}, {}, Cause.ACCOUNT),
        ("ollama", 500, {"message": "no user query found in messages"}, {}, Cause.OVERFLOW),
        ("generic", 413, {"message": "The prompt has too many tokens."}, {}, Cause.OVERFLOW),
        ("generic", 413, {"message": "Request Entity Too Large"}, {}, Cause.REQUEST),
        ("generic", 429, {"message": "Too many tokens, please wait before trying again."}, {}, Cause.BUSY),
        ("generic", 429, {"message": "Request too large for m on tokens per min: Limit 9000"}, {}, Cause.OVERFLOW),
        ("generic", 400, {"message": "Eingabe zu umfangreich: 12000 statt 8192 Tokens"}, {}, Cause.OVERFLOW),
        ("generic", 400, {"message": "Zeit abgelaufen: 12000 statt 8192"}, {}, Cause.REQUEST),
        ("generic", 400, {"message": "Fehler 4711 in Zelle 2044"}, {}, Cause.REQUEST),
        ("generic", 401, {"message": "No."}, {}, Cause.KEY),
        ("vllm", 400, {"message": "No user query found in messages."}, {}, Cause.REQUEST),
        ("generic", 429, {"message": "You exceeded the long context rate limit."}, {}, Cause.BUSY),
        ("generic", 502, {"message": "Timeout exceeded while awaiting context"}, {}, Cause.SERVER_ERROR),
        ("generic", 502, {"message": "POST /v1/responses failed"}, {}, Cause.SERVER_ERROR),
        ("openrouter", 200, {"code": 402, "message": "Prompt tokens limit exceeded: 9000 > 2000"}, {}, Cause.ACCOUNT),
        ("openrouter", 200, {"code": 401, "message": "No."}, {}, Cause.KEY),
        ("openrouter", 400, {"code": 400, "metadata": {"raw": '{"code": "Arrearage"}'}}, {}, Cause.ACCOUNT),
        (
            "qwen",
            429,
            {"code": "Throttling", "message": "token-plan 1-day quota has been exhausted"},
            {},
            Cause.ACCOUNT,
        ),
        ("kimi", 401, {"message": "This plan supports only k3 up to 256K context."}, {}, Cause.OVERFLOW),
        ("generic", 400, {"code": "context_too_large", "message": "..."}, {}, Cause.OVERFLOW),
        ("kimi", 429, {"message": "The request reached the TPD rate limit"}, {}, Cause.ACCOUNT),
        ("minimax", 200, {"code": 1027, "message": "..."}, {}, Cause.MODERATION),
        ("gemini", 400, {"code": "recitation", "message": "..."}, {}, Cause.MODERATION),
        ("lmstudio", 400, {"message": "Cannot truncate prompt with n_keep (9000) >= n_ctx (2048)"}, {}, Cause.OVERFLOW),
    ],
)
def test_the_cause_is_read_from_words_status_and_request(profile, status, fields, headers, cause):
    error, sent = read_error(json.dumps({"error": fields}).encode()), request([user("word " * 10_000)])
    assert classify(target_for(profile).profile, status, error, sent, headers).likeliest_cause is cause


@pytest.mark.parametrize(
    "status, words, cause",
    [(400, "prompt is too long: 9000 tokens > 8192 maximum", Cause.OVERFLOW), (500, "EOF", Cause.SERVER_ERROR)],
)
def test_a_gateways_preface_is_no_cause(status, words, cause):
    error = read_error(f"CC Switch local proxy failed at /responses. Provider: p; model: m; cause: {words}".encode())
    assert classify(target_for("generic").profile, status, error, request([user()])).likeliest_cause is cause


@pytest.mark.parametrize(
    "status, words, cause",
    [
        (400, "Failed to load the model: a context length of 131072 needs more memory", Cause.OVERFLOW),
        (402, "We are unable to verify your membership.", Cause.ACCOUNT),
    ],
)
def test_a_doubtful_error_is_left_to_a_control(status, words, cause):
    assert classify(target_for("generic").profile, status, read_error(words.encode()), {}).cause is not cause


def test_what_an_error_repeats_of_the_conversation_is_no_cause():
    said = "my rate limit and the maximum context length worry me"
    error = read_error(f"Cannot read this: '{said}'".encode())
    assert classify(target_for("generic").profile, 400, error, request([user(said)])).cause is Cause.REQUEST


@pytest.mark.parametrize(
    "headers, text, seconds",
    [
        ({"retry-after": "3"}, "try again in 9s", 3),
        ({"retry-after": "Sun, 09 Sep 2001 01:47:40 GMT"}, "", 60),
        ({"retry-after-ms": "250", "retry-after": "1"}, "", 0.25),
        ({"retry-after": "soon"}, "Please try again in 1m30s.", 90),
        ({}, "Try again in 2 hours and 5 minutes", 7500),
        ({}, "try again in 120ms", 0.12),
        ({}, '{"resets_at": 1000000500}', 500),
        ({}, '{"resets_in_seconds":42}', 42),
        ({}, "Your limit will reset at 2001-09-09 10:46:40", 3600),
        ({}, "It resets at 2001-09-09T02:46:40Z", 3600),
        ({}, "Made at 2001-09-09 10:46:40 in 3 steps", None),
    ],
)
def test_a_stated_wait(headers, text, seconds):
    assert stated_wait(headers, text, now=1_000_000_000) == seconds
