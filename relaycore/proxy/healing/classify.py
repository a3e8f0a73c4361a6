"""Classification of an upstream's errors.

Codes and the status come first, then explicit words. Words that only hint make a suspicion, which the policy tests.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import cache, cached_property
from typing import NamedTuple

from relaycore.core.wire.errors import NO_ENDPOINT_STATUSES, REDIRECT_CODE, ApiError, inner_error
from relaycore.core.wire.items import Json
from relaycore.profiles import Profile
from relaycore.profiles.library import BUILT_IN_NAMES, built_in
from relaycore.profiles.schema import Errors
from relaycore.proxy.healing import overflow, phrases
from relaycore.proxy.healing.candidates import RemedyFinder, body_limit_remedies
from relaycore.proxy.healing.error_text import conversation_of, parse_error, redact_error, stated_wait, without_echoes
from relaycore.proxy.healing.features import RequestInventory
from relaycore.proxy.healing.overflow import OverflowEvidence, TokenCounts
from relaycore.proxy.healing.remedy import Remedies

_REFUSALS = (400, 413, 415, 422)
_TRANSIENT = (408, 409, 425, 499)
_SHORT_WAIT_SECONDS = 300
# A tool may be called `content_filter`.
_NAMES = re.compile(r"""\b(function|tool|parameter|field):? (['"`]).*?\2|\.\w+': '.*?'""")
_WRAPPERS = re.compile(r"(?:[\w.]*(?:Error|Exception)(?::| -) )+")
# CC Switch names the path and the model before every error, whatever its cause.
_PREFACE = re.compile(r"^CC Switch local proxy failed .{0,300}?; cause: ")
_STATUSES_IN_A_STREAM = ("401", "402", "403", "429")
_WORD_BREAK = re.compile(r"[_.-]|(?<=[a-z])(?=[A-Z])")
_IDS = re.compile(r"[\w-]*\d[\w-]*|\b[a-z]{20,}\b", re.ASCII | re.IGNORECASE)


class Cause(Enum):
    MODERATION = auto()
    """A filter, a policy or a firewall. It is never evaded."""
    OVERFLOW = auto()
    ACCOUNT = auto()
    """No balance, or a quota that is spent for longer than a turn can wait."""
    KEY = auto()
    CIPHERTEXT = auto()
    REQUEST = auto()
    """Something in the request, which a remedy may change."""
    BUSY = auto()
    """An overload or a rate limit."""
    SERVER_ERROR = auto()
    """The upstream has failed, and says no more. If that keeps coming, the request's form may be why."""
    NO_ENDPOINT = auto()
    OTHER = auto()
    """Neither waiting nor a remedy would help, as when the model does not exist."""


class Verdict(NamedTuple):
    """What an error means, and what to try next."""

    cause: Cause
    remedies: Remedies = ()
    """The remedies for what the error names, the likeliest first."""
    is_exact: bool = False
    """Whether the error names a place or a field, and not only a topic."""
    wait: float | None = None
    """The seconds that the upstream asks to wait."""
    token_counts: TokenCounts = TokenCounts()
    fingerprint: str = ""
    """The message without quotations, numbers and ids, by which two errors are compared."""
    message: str = ""
    """The message with keys and the conversation masked, which is safe to store."""
    is_understood: bool = True
    """False if only its status is known, and that status is also used for a bad key or a spent account."""
    suspicion: "Verdict | None" = None
    """The verdict that the error's words hint at. It replaces this one once a repeat or a control confirms it."""

    @property
    def likeliest_cause(self) -> Cause:
        return (self.suspicion or self).cause


def classify(
    profile: Profile, status: int, error: ApiError, sent: Json, headers: Mapping[str, str] = {}, now: float = 0
) -> Verdict:
    """Classify an error in reply to the request `sent`. `status` is 200 for an error inside a stream."""
    if error.code == REDIRECT_CODE:
        return Verdict(Cause.OTHER, message=error.message)
    conversation = conversation_of(sent)
    if status < 300 and error.code in _STATUSES_IN_A_STREAM:  # After its 200, a gateway puts the status here.
        status = int(error.code)
    outer = error._replace(message=without_echoes(_PREFACE.sub("", error.message), conversation))
    wait = stated_wait(headers, f"{outer.message} {error.rest}", now)
    classifier = _Classifier(profile, status, outer, sent, wait)
    # A gateway's label for an error says less than the error that it wraps.
    inner = inner_error(outer) or ApiError("", _WRAPPERS.sub("", outer.message), "", outer.param)
    if inner.message != outer.message and (within := _Classifier(profile, status, inner, sent, wait)).is_informative:
        classifier = within
    fingerprint = without_ids(f"{outer.param} {outer.message}")
    verdict, message = classifier.verdict(), redact_error(error.message, conversation)
    suspicion = verdict.suspicion and verdict.suspicion._replace(wait=wait, fingerprint=fingerprint, message=message)
    return verdict._replace(wait=wait, fingerprint=fingerprint, message=message, suspicion=suspicion)


def cause_of(profile: Profile, status: int, error: ApiError) -> Cause:
    """Return the likeliest cause of an error whose request is not at hand, so that no experiment can be made."""
    return classify(profile, status, error, {}).likeliest_cause


def without_ids(message: str) -> str:
    """Mask the numbers and ids in which two errors that say the same may differ."""
    return _IDS.sub("#", message)


@cache
def _vendors_errors() -> list[Errors]:
    return [built_in(name).errors for name in BUILT_IN_NAMES]


def _listed_cause(lists: Iterable[Errors], codes: Sequence[str], message: str, is_own: bool) -> Cause | None:
    """Look an error up in profiles' `errors`. That a code is transient holds only for the vendor that says so."""
    for errors in lists:
        for cause, patterns, texts in (
            (Cause.MODERATION, errors.moderation, (*codes, message)),
            (Cause.OVERFLOW, errors.overflow, (*codes, message)),
            (Cause.ACCOUNT, errors.account, (*codes, message)),
            (Cause.CIPHERTEXT, errors.ciphertext, (*codes, message)),
            (Cause.BUSY, errors.passing, (*codes, message) if is_own else (message,)),
        ):
            if patterns and any(re.search(one, text, re.IGNORECASE) for one in patterns for text in texts):
                return cause
    return None


class _Classifier:
    """Classifies one error. A gateway's error and the one that it wraps each get their own."""

    def __init__(self, profile: Profile, status: int, error: ApiError, sent: Json, wait: float | None) -> None:
        self._profile, self._status, self._error, self._sent, self._wait = profile, status, error, sent, wait
        self._message = _NAMES.sub("", error.message)
        # As written and as words, so that `InsufficientBalance` is known as `insufficient_balance` is.
        self._codes = error.code, error.kind, _WORD_BREAK.sub(" ", error.code), _WORD_BREAK.sub(" ", error.kind)
        self._parsed = parse_error(error, sent)

    @cached_property
    def _finder(self) -> RemedyFinder:
        return RemedyFinder(self._parsed, RequestInventory(self._sent), self._profile)

    @cached_property
    def _named_remedies(self) -> Remedies:
        """The remedies for what the error names. A drop holds for other threads only if the whole kind is refused."""
        is_of_kind = self._says(phrases.REFUSING_THE_KIND)
        return tuple(
            one._replace(scope="history") if one.overlay.keys() & {"drop", "refuses"} and not is_of_kind else one
            for one in self._finder.remedies()
        )

    @cached_property
    def _overflow(self) -> OverflowEvidence:
        return overflow.evidence_in(self._parsed, self._status, self._finder.is_exact)

    @property
    def is_informative(self) -> bool:
        """Whether the error says anything beyond its status."""
        return bool(self._by_code() or self._by_words() or self._suspected()) or self._finder.is_exact

    def verdict(self) -> Verdict:
        if cause := self._by_code() or self._by_decisive_status():
            return self._verdict_for(cause)
        cause, suspected = self._by_words() or self._by_status(), self._suspected()
        suspicion = self._verdict_for(suspected) if suspected and suspected is not self._by_words() else None
        return self._verdict_for(cause)._replace(is_understood=self._is_understood(cause), suspicion=suspicion)

    def _verdict_for(self, cause: Cause) -> Verdict:
        if cause is Cause.OVERFLOW:
            counts = overflow.token_counts_in(self._parsed, self._sent)
            remedies = tuple(overflow.output_limit_remedies(self._parsed, counts, self._sent))
            return Verdict(cause, remedies, token_counts=counts)
        if cause is not Cause.REQUEST:
            return Verdict(cause)
        blames_the_body = self._parsed.says_too_much and self._parsed.mentions(r"body|payload|entity")
        if (self._status == 413 or (blames_the_body and not self._named_remedies)) and not self._finder.is_exact:
            return Verdict(cause, tuple(body_limit_remedies(self._parsed, self._sent)), is_exact=True)
        return Verdict(cause, self._named_remedies, self._finder.is_exact)

    def _says(self, words: phrases.Phrases) -> bool:
        return words.is_in(*self._codes, self._message)

    def _by_code(self) -> Cause | None:
        """Read the profile's own codes, then other vendors', which gateways pass on, then those that many share."""
        codes = self._error.code, self._error.kind
        if cause := _listed_cause([self._profile.errors], codes, self._message, is_own=True):
            return cause
        # Vendors' numeric codes clash, so use them only for an unknown server's 400, where the status is no help.
        takes_numbers = self._profile.url is None and self._status == 400
        foreign_codes = [one for one in codes if takes_numbers or not one.isdecimal()]
        if cause := _listed_cause(_vendors_errors(), foreign_codes, self._message, is_own=False):
            return cause
        if self._says(phrases.CIPHERTEXT):
            return Cause.CIPHERTEXT
        if phrases.MODERATION.is_in(*self._codes) and not self._says(phrases.CLOSED_ACCOUNT):
            return Cause.MODERATION
        if phrases.OVERFLOW.is_in(*self._codes):
            return Cause.OVERFLOW
        if phrases.ACCOUNT.is_in(*self._codes) and not self._is_brief_limit():
            return Cause.ACCOUNT
        return Cause.KEY if self._error.code == "invalid_api_key" else None

    def _by_decisive_status(self) -> Cause | None:
        if self._status == 402 and self._has_short_wait():
            return Cause.BUSY
        if self._status == 402 and not self._says(phrases.FOR_THE_MOMENT):
            return Cause.ACCOUNT
        if self._status == 401 and not (self._finder.is_exact and self._named_remedies):
            return Cause.KEY
        if self._status == 429 and (self._wait or 0) > _SHORT_WAIT_SECONDS:
            return Cause.ACCOUNT
        return None

    def _by_words(self) -> Cause | None:
        """Read the words that are explicit enough to act on without an experiment."""
        status = self._status
        is_failure = status == 429 or (status >= 500 and phrases.SERVER_ERROR.is_in(self._message))
        if self._is_firewall() or (self._says(phrases.MODERATION) and not is_failure):
            return Cause.MODERATION
        # If the request has images, the filter may mean one of them, and the thread can go on without it.
        if self._says(phrases.IMAGE_FILTER) and not (is_failure or RequestInventory(self._sent).image_urls):
            return Cause.MODERATION
        is_explicit_overflow = self._overflow is OverflowEvidence.EXPLICIT
        if (is_explicit_overflow and phrases.OVERFLOW.is_in(self._message)) or self._exceeds_a_whole_minute():
            return Cause.OVERFLOW
        if self._is_account_spent():
            return Cause.ACCOUNT if status == 403 else None
        if self._says(phrases.NO_RESPONSES_API):
            return Cause.NO_ENDPOINT
        if self._says(phrases.NOT_THERE) or (self._error.param == "model" and status in (400, 404, 422)):
            return Cause.OTHER
        if is_explicit_overflow and not self._says(phrases.RATE_LIMIT):
            return Cause.OVERFLOW
        if self._speaks_of_load(*self._codes, self._message) and not self._finder.is_exact:
            return Cause.BUSY
        return None

    def _suspected(self) -> Cause | None:
        """Read the words that only hint at a cause."""
        if self._is_firewall():
            return None
        if self._is_account_spent():
            return Cause.ACCOUNT
        if self._says(phrases.CLOSED_ACCOUNT):
            return Cause.KEY
        if self._by_words():
            return None
        is_failure = self._status == 429 or phrases.SERVER_ERROR.is_in(self._message)
        if self._says(phrases.BAD_KEY) and not (is_failure or self._finder.is_exact):
            return Cause.KEY
        if self._overflow is OverflowEvidence.HINT:
            return Cause.OVERFLOW
        if is_failure or self._says(phrases.TRY_AGAIN) or self._status in NO_ENDPOINT_STATUSES:
            return None
        # A wrong model or path is a mistake in the channel's settings. Neither waiting nor failover should hide it.
        is_wrong_model = self._status >= 500 and self._says(phrases.WRONG_MODEL)
        is_wrong_path = self._status <= 500 and self._says(phrases.WRONG_PATH)
        return Cause.OTHER if is_wrong_model or is_wrong_path else None

    def _by_status(self) -> Cause:
        status = self._status
        is_failure = phrases.SERVER_ERROR.is_in(self._message) or phrases.TRY_AGAIN.is_in(self._message)
        if status in (*_TRANSIENT, 429):
            return Cause.BUSY
        if status in _REFUSALS:
            return Cause.SERVER_ERROR if is_failure and not self._finder.is_exact and status != 413 else Cause.REQUEST
        is_refusing = self._finder.is_exact or phrases.REFUSING.is_in(self._message)
        if self._named_remedies and is_refusing and not is_failure and not self._parsed.mentions("<html"):
            return Cause.REQUEST
        if status in NO_ENDPOINT_STATUSES and phrases.NO_SUCH_PATH.is_in(self._error.message):
            return Cause.NO_ENDPOINT
        if status < 300:
            is_labelled = phrases.FAULT_OF_THE_REQUEST.is_in(self._error.code, self._error.kind)
            return Cause.REQUEST if is_labelled and not is_failure else Cause.SERVER_ERROR
        if status >= 500:
            return Cause.BUSY if status in (503, 529) else Cause.SERVER_ERROR
        return Cause.KEY if status == 401 else Cause.OTHER

    def _is_understood(self, cause: Cause) -> bool:
        if 300 <= self._status < 400:
            return True
        if cause is Cause.OTHER:  # Under a 5xx, a model may be missing only for a moment.
            return self._by_words() is Cause.OTHER and self._status < 500
        if self._status >= 500 or self._status in _TRANSIENT:
            return True
        if cause is Cause.SERVER_ERROR:
            return self._says(phrases.SERVER_ERROR)
        if cause is not Cause.BUSY or self._says(phrases.SHORT_PERIOD) or not self._message:
            return True
        # Vendors give every 429 the type of a rate limit, so count the code only if it differs from the type.
        code = self._error.code if self._error.code != self._error.kind else ""
        is_limit = self._has_short_wait() or self._speaks_of_load(code, self._message) or self._says(phrases.LOAD)
        return is_limit and not self._says(phrases.ABOUT_A_QUOTA)

    def _is_firewall(self) -> bool:
        return self._status == 451 or (self._status in (403, 406) and self._says(phrases.FIREWALL))

    def _is_account_spent(self) -> bool:
        if phrases.LONG_PERIOD.is_in(self._message, self._error.rest):
            return True
        ends_soon = self._is_brief_limit() or (self._status == 429 and self._has_short_wait())
        return self._says(phrases.ACCOUNT) and not ends_soon

    def _is_brief_limit(self) -> bool:
        return self._says(phrases.SHORT_PERIOD) and not phrases.LONG_PERIOD.is_in(self._message)

    def _has_short_wait(self) -> bool:
        return self._wait is not None and self._wait <= _SHORT_WAIT_SECONDS

    def _speaks_of_load(self, *texts: str) -> bool:
        return any(one.is_in(*texts) for one in (phrases.RATE_LIMIT, phrases.SHORT_PERIOD, phrases.LOAD))

    def _exceeds_a_whole_minute(self) -> bool:
        """Whether one request is larger than a whole minute's tokens, so that waiting cannot help."""
        return self._parsed.mentions(r"request too large.*tokens per min") and not self._parsed.mentions(r"\bused\b")
