"""What differs between upstreams, as data. A turn follows a profile's capabilities, not its name."""

from relaycore.profiles.schema import Profile

__all__ = ["Profile"]
