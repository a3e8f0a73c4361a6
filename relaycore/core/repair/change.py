"""Names that have moved, until their importers follow."""

from relaycore.core.repair.losses import losses_of_edit as losses_of_edit
