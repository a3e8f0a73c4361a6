"""What differs between upstreams, as data. Code asks a profile a question, and never asks for its name."""

from relaycore.profiles.schema import Profile

__all__ = ["Profile"]
