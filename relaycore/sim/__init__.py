"""Strict offline upstreams. They share no code with the relay, so that they can judge it."""

from relaycore.sim.deepseek import DeepSeek
from relaycore.sim.generic import Generic, Plain
from relaycore.sim.openai import OpenAI
from relaycore.sim.script import Call, Reply, Request, Say
from relaycore.sim.server import Server

__all__ = ["Call", "DeepSeek", "Generic", "OpenAI", "Plain", "Reply", "Request", "Say", "Server", "for_saved_requests"]


def for_saved_requests(simulator: str) -> DeepSeek | Generic | OpenAI:
    """By a profile's `simulator`. The plain one also stands for servers that want a field or two more."""
    if simulator in ("openai", "chatgpt"):
        return OpenAI(chatgpt=simulator == "chatgpt", trusting=True)
    if simulator == "plain":
        return Plain(also_reads="id status encrypted_content")
    return DeepSeek() if simulator == "deepseek" else Generic()
