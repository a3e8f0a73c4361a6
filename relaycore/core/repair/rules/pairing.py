"""Names that have moved, until their importers follow."""

from relaycore.core.repair.rules.order import MissingOutput as MissingOutput
from relaycore.core.repair.rules.order import OrphanOutput as OrphanOutput
