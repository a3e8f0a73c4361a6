"""Strict offline upstreams. They share no code with the relay, so that they can judge it."""

from relaycore.sim.chat import ChatSimulator
from relaycore.sim.deepseek import DeepSeek
from relaycore.sim.generic import GenericSimulator, PlainSimulator
from relaycore.sim.messages import MessagesSimulator
from relaycore.sim.openai import OpenAI
from relaycore.sim.script import Reply, Request, Say, ScriptedCall
from relaycore.sim.server import Server

__all__ = [
    "ChatSimulator",
    "DeepSeek",
    "GenericSimulator",
    "MessagesSimulator",
    "OpenAI",
    "PlainSimulator",
    "Reply",
    "Request",
    "Say",
    "ScriptedCall",
    "Server",
    "for_saved_requests",
]


def for_saved_requests(
    simulator: str, api: str = "responses"
) -> ChatSimulator | DeepSeek | GenericSimulator | MessagesSimulator | OpenAI:
    """Return the simulator for a profile's `simulator` and `api`. The plain one also accepts a few extra fields."""
    if simulator == "deepseek":
        return DeepSeek(api=api)
    if api == "messages":
        return MessagesSimulator(trusting=True)
    if api == "chat":
        return ChatSimulator(vendor="openai" if simulator == "openai" else "any")
    if simulator in ("openai", "chatgpt"):
        return OpenAI(chatgpt=simulator == "chatgpt", trusting=True)
    return PlainSimulator(also_reads="id status encrypted_content") if simulator == "plain" else GenericSimulator()
