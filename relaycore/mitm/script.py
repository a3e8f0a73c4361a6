"""What `mitmdump -s` loads from an installed package; `relaycore config --paths` says where it is."""

from relaycore.mitm.addon import Relay

addons = [Relay()]
