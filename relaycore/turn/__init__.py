"""The path of one turn: route, recall, repair, send, answer, record. It sees headers and bytes, but no sockets."""

from relaycore.turn.engine import Engine
from relaycore.turn.turn import Turn

__all__ = ["Engine", "Turn"]
