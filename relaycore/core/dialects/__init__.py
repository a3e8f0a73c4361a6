"""Translate between Responses, the relay's internal form, and the protocols that upstreams speak. No I/O."""

from relaycore.core.dialects.chat import ChatDialect
from relaycore.core.dialects.decoding import AnswerDecoder, DecoderNotes
from relaycore.core.dialects.dialect import Dialect, Encoded
from relaycore.core.dialects.messages import MessagesDialect

DIALECTS: dict[str, Dialect] = {"responses": Dialect(), "chat": ChatDialect(), "messages": MessagesDialect()}
"""The dialect for each value of a profile's `api`."""

__all__ = ["DIALECTS", "AnswerDecoder", "DecoderNotes", "Dialect", "Encoded"]
