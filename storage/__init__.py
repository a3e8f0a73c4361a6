"""An incremental log of conversation turns on SQLite. It knows nothing of HTTP or of what the items mean."""

from storage.log import SessionLog
from storage.model import Config, Corrupt, Header, NewerFormat, StorageError, TooLarge, Turn

__all__ = ["Config", "Corrupt", "Header", "NewerFormat", "SessionLog", "StorageError", "TooLarge", "Turn"]
