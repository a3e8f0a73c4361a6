"""How an attempt can end."""

from typing import Literal, NamedTuple

from relaycore.healing.classify import Verdict
from relaycore.wire.errors import ApiError


class Completed(NamedTuple):
    """The upstream has answered."""


class Refused(NamedTuple):
    """It has sent an error of its own, under an error status or inside a 200."""

    error: ApiError
    verdict: Verdict


class Unreachable(NamedTuple):
    """It has not seen the request."""

    error: ApiError


class Cut(NamedTuple):
    """What came of its answer cannot be used."""

    error: ApiError
    kind: Literal["connection", "silence", "cut", "broken", "empty", "no_summary"]


type Outcome = Completed | Refused | Unreachable | Cut
