"""Whole-log jobs: listing, checking, expiry and deletion."""

from storage import rows
from storage.log import SessionLog
from storage.model import Header, Json
from storage.removal import Removed, clean_up, delete_thread
from storage.verification import verify

__all__ = ["Removed", "clean_up", "delete_thread", "sizes", "threads", "turns", "verify"]

_STORED = "SELECT conversation, response_id, parent_response_id, channel, details, created_at, item_count FROM "
_EITHER_FORM = f"({_STORED}{rows.TURNS} UNION {_STORED}{rows.SNAPSHOTS})"


def threads(log: SessionLog) -> list[Json]:
    with log.database.reading() as connection:
        found = connection.execute(
            "SELECT thread, owner, heads.response_id, updated_at, count(*) AS turns, "
            "max(iif(stored.response_id = heads.response_id, channel, '')) AS channel, "
            "max(iif(stored.response_id = heads.response_id, item_count, 0)) AS items "
            f"FROM responses_chat_heads AS heads JOIN {_EITHER_FORM} AS stored USING (conversation) "
            "GROUP BY conversation ORDER BY updated_at DESC"
        )
        return [dict(row) for row in found]


def turns(log: SessionLog, thread: str) -> list[Header]:
    with log.database.reading() as connection:
        found = connection.execute(
            f"{rows.select_headers(_EITHER_FORM)} WHERE thread = ? ORDER BY created_at",
            (thread,),
        )
        return [rows.header_of(row) for row in found]


def sizes(log: SessionLog) -> dict[str, int]:
    with log.database.reading() as connection:
        tables = {"threads": "heads", "turns": "turns", "checkpoints": "checkpoints", "snapshots": "sessions"}
        counts = {
            name: connection.execute(f"SELECT count(*) FROM responses_chat_{table}").fetchone()[0]
            for name, table in tables.items()
        }
    blobs = [path.stat().st_size for path in log.blobs.files()]
    files = log.config.folder.glob(f"{log.config.database.name}*")
    return counts | {
        "blobs": len(blobs),
        "database_bytes": sum(f.stat().st_size for f in files),
        "blob_bytes": sum(blobs),
    }
