"""Names that have moved, until their importers follow."""

from relaycore.core.repair.content import text_bytes as text_bytes
