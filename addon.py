"""What `mitmdump -s addon.py` loads."""

from relaycore.mitm.addon import Relay

addons = [Relay()]
