"""The path of one turn: route, recall, repair, restore, record. It sees headers and bytes, but no sockets."""

from relaycore.relay.engine import Engine
from relaycore.relay.turn import Turn

__all__ = ["Engine", "Turn"]
