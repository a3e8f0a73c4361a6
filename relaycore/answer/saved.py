"""An answer that has been kept as bytes, read without a turn."""

from relaycore.answer.ledger import Ledger
from relaycore.answer.reader import Reader
from relaycore.dialects import Decoder
from relaycore.profiles import Profile
from relaycore.repair import Repaired
from relaycore.repair.rules.answers import ARGUMENT_SYNTAX, ESTIMATED_USAGE, PATCH_MARKERS

_AS_WRITTEN = Profile(
    complete_answers=True,
    reasoning="ciphertext",
    ignore=(ESTIMATED_USAGE.name, ARGUMENT_SYNTAX.name, PATCH_MARKERS.name),
)


def read_saved(body: bytes, decoder: Decoder | None = None) -> Reader:
    """The body of a 200, streamed or whole. What the model wrote and what the upstream counted stay as they are."""
    request = {"model": ""}
    reader = Reader(Ledger(request, "", 0), Repaired(request, []), _AS_WRITTEN, decoder, recovers_dsml=False)
    reader.feed(body)
    reader.close()
    return reader
