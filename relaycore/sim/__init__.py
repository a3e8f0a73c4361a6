"""Strict offline upstreams. They share no code with the relay, so that they can judge it."""

from relaycore.sim.deepseek import DeepSeek
from relaycore.sim.openai import OpenAI
from relaycore.sim.script import Call, Reply, Request, Say
from relaycore.sim.server import Server

__all__ = ["Call", "DeepSeek", "OpenAI", "Reply", "Request", "Say", "Server"]
