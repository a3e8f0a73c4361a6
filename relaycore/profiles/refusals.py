"""What kind of refusal an upstream's error is."""

import re
from enum import Enum, auto

from relaycore.profiles.schema import Profile
from relaycore.wire.errors import ApiError


class Cause(Enum):
    MODERATION = auto()
    OVERFLOW = auto()
    ACCOUNT = auto()
    """No balance, or a spent quota."""
    KEY = auto()
    CIPHERTEXT = auto()
    REQUEST = auto()
    """Something in the request, which a remedy may cure."""
    OTHER = auto()
    """An outage, a rate limit, or something else that no change to the request would help."""


# Resellers pass on their vendors' wordings, so these hold for every profile. A profile's `errors` add to them.
_PATTERNS = {
    "moderation": (
        r"content.exists.risk|request (was )?blocked|moderation (\w+ )?(block|flag|reject|fail|error)|moderation_\w"
        r"|(content|usage|safety|cyber|bio)[ _-]?(management )?(polic|filter|system|violation|moderation|safety)"
        r"|policy.violation|violat\w* (\w+ ){0,4}(polic|guideline|terms)|\bflagged\b|safety (reason|check|review)"
        r"|(inappropriate|sensitive|unsafe|harmful|prohibited|disallowed|objectionable|offensive|illegal|high.risk)"
        r"[ _]?(content|information|word|material)|considered (high.risk|unsafe|harmful)|_sensitive\b|guardrail"
        r"|jailbreak|\babus(e|ive)\b|terms of (service|use)|(blocked|refused|rejected) (due to|for|by) (\w+ )?safety"
        r"|data.?inspection.?failed|responsible.?ai|敏感|违规|审核|不合规|不安全"
    ),
    "overflow": (
        r"context[ _]length[ _]exceeded|maximum context length|exceed\w*[ _](\w+ ){0,3}context[ _](size|window|length)"
        r"|context (window|size|length) (\w+ ){0,2}exceeded|prompt is too long|maximum (model|prompt) length"
        r"|exceeded model token limit|too many (input )?tokens|exceeds? (the )?max\w* (\w+ ){0,2}tokens"
        r"|prompt exceeds max|reduce the length of the messages|than the (model's )?context|context window exceeds"
        r"|input is too long for|上下文.{0,4}(长度|窗口)"
    ),
    "account": (
        r"insufficient[ _](quota|balance|credits?|funds)|usage_limit_reached|usage_not_included|spend_limit_exceeded"
        r"|billing_hard_limit_reached|credit_balance_exhausted|organization_usage_limit_exceeded|billing_not_active"
        r"|credit balance is too low|insufficient_user_quota|arrearage|account.?overdue|余额不足|额度不足|欠费"
    ),
    "ciphertext": (
        r"invalid_encrypted_content|encrypted_context_invalid|Item with id 'rs_\S*' not found"
        r"|encrypted (function output )?(content|continuation)|could not be decrypted"
    ),
}
_CAUSES = {
    "moderation": Cause.MODERATION,
    "overflow": Cause.OVERFLOW,
    "account": Cause.ACCOUNT,
    "ciphertext": Cause.CIPHERTEXT,
}
# A tool may be called `content_filter`, and a validator may repeat what the user wrote.
_FROM_THE_REQUEST = re.compile(
    r"""input_value=.*?, input_type|\.\w+': '.*?'"""
    r"""|\b(function|tool|parameter|field):? (['"`]).*?\2"""
)
_BAD_KEY = re.compile(r"invalid_api_key|authentication_error|(incorrect|invalid) api.key", re.IGNORECASE)
_NOT_THE_REQUEST = re.compile(
    r"rate.?limit|too many requests|overloaded|server_error|internal.(server.)?error|(service|temporarily).unavailable"
    r"|\btimed? ?out\b(?!['\"`_])|previous_response_not_found|model_not_found|supported API model names|slow_down"
    r"|model \S+ (does not exist|not found)",
    re.IGNORECASE,
)


def cause_of(profile: Profile, status: int, error: ApiError) -> Cause:
    """`status` is 200 for a refusal inside a stream."""
    words = (error.code, error.kind, _FROM_THE_REQUEST.sub("", error.message))
    if status < 500:
        for name, cause in _CAUSES.items():
            patterns = (_PATTERNS[name], *getattr(profile.errors, name))
            if any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns for text in words):
                return Cause.OTHER if status == 429 and cause is Cause.OVERFLOW else cause
    if status == 402:
        return Cause.ACCOUNT
    if status == 401 or (status < 500 and any(map(_BAD_KEY.search, words))):
        return Cause.KEY
    # Gateways label all sorts of things `server_error`, so a status is believed over that label.
    telling = words if status == 200 else [text for text in words if text != "server_error"]
    is_about_request = status in (200, 400, 413, 422) and not any(map(_NOT_THE_REQUEST.search, telling))
    return Cause.REQUEST if is_about_request else Cause.OTHER
