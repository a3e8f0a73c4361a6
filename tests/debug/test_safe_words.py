"""Errors stay readable, and hold nothing of the user's."""

import re

import pytest

from relaycore.core.repair import RULES
from relaycore.core.wire.safe_words import safe_error

BODY = {
    "model": "m",
    "input": [{"role": "user", "content": "the account key is hunter2, my limit is 73519, do not use it"}],
    "instructions": "remove all\n\tthese files, then stop\nthe service",
    "tenant": 48213,
}


@pytest.mark.parametrize(
    "message",
    [
        "Unknown parameter: 'input[3].phase'.",
        "Invalid 'input[12].arguments': string too long. Expected a maximum length of 1048576.",
        "This model's maximum context length is 131,072 tokens.",
        "body.input.3.content: Extra inputs are not permitted",
        "Unsupported value: 'reasoning.effort' does not support 'xhigh'. Supported values are: 'low', 'high'.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 393216]",
        "Too many images: at most 600 are allowed.",
        "Input exceeds the limit of 272000 tokens.",
        "413 Request Entity Too Large",
        "context_length_exceeded",
    ],
)
def test_an_error_that_is_only_about_the_api_is_kept(message):
    assert safe_error(message, BODY) == message


def test_every_symptom_is_kept():
    symptoms = {symptom for rule in RULES.values() for symptom in rule.symptoms.values() if rule.effect == "rejected"}
    for symptom in symptoms:
        message = " ".join(re.sub(r"<\w+>", " ", symptom.replace("<start>oo", "Too")).split())
        assert safe_error(message, BODY) == message or message.startswith("200")


@pytest.mark.parametrize(
    ("message", "safe"),
    [
        ("Invalid value: the account key is hunt", "Invalid value: ***"),
        ("Invalid value 'do not use...'", "Invalid value '***...'"),
        ("Invalid value: do not use it", "Invalid value: ***"),
        ("Invalid value: remove all\nthese files", "Invalid value: ***"),
        ("Invalid value 'stop the'", "Invalid value '***'"),
        ("The limit is 4035493", "The limit is ***"),
        ("Invalid\tzebra\nvalue", "Invalid *** value"),
        ("Invalid value 48213, limit is 73519", "Invalid value ***"),
        ("Failed at api.internal:8443 (10.1.2.3)", "Failed at *** (***)"),
        ("Incorrect API key provided: sk-****file. 机密", "Incorrect API key provided: ***"),
        ("Unknown parameter: 'input[0].tenant'.", "Unknown parameter: 'input[0].***'."),
        ("Invalid input[48213]", "Invalid input[***]"),
        ("bad \x1b\ud800🙂 /data/key", "bad ***"),
    ],
)
def test_the_rest_is_masked(message, safe):
    assert safe_error(message, BODY) == safe == safe_error(safe, BODY)


def test_the_caller_can_vouch_for_a_word_or_replace_it():
    message = "Unknown parameter input[0].tenant for call_7x."
    expected = "Unknown parameter input[0].tenant for call_q0."
    assert safe_error(message, BODY, also=["tenant"], stand_ins={"call_7x": "call_q0"}) == expected


def test_a_name_that_is_also_a_word_is_replaced_only_where_it_is_quoted():
    assert safe_error("Invalid value for 'value'", BODY, stand_ins={"value": "q0"}) == "Invalid value for 'q0'"


def test_a_known_error_stays_although_the_request_quotes_it():
    message = "Tool names must be unique."
    body = {"input": f"Why do I get: {message}"}
    assert safe_error(message, body, phrases=[message]) == message
    assert safe_error(message, body) == "***."
