"""The session log's tables. A released migration is never edited: add a new one.

A row of each `responses_chat_` table holds:

- `heads`: a conversation's owner, thread, latest response id, and `updated_at`, which clean-up goes by.
- `turns`: a delta, the parent's response id, the channel, pending calls, the item count and two hashes. The parent is
  the `previous_response_id`, else the turn that wrote the last model item of the input.
- `checkpoints`: the full list of item numbers, as differences, compressed.
- `items`: a zstd pack of numbered items, one JSON line each. Rewritten items use their old pack as its dictionary.
- `sessions`: a whole snapshot, in `legacy` and `shadow` mode.
- `marks`: a hashed fact, such as which turn wrote an item, which account made or refused a ciphertext, or that a client
  has deleted an id.
- `blobs`: a blob that a conversation needs.
"""

from storage.database import sql_migrations

_FORMAT_1 = """
CREATE TABLE responses_chat_heads (
    conversation INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    thread TEXT NOT NULL,
    response_id TEXT,
    updated_at REAL NOT NULL,
    UNIQUE (thread, owner)
);
CREATE TABLE responses_chat_turns (
    conversation INTEGER NOT NULL,
    response_id TEXT NOT NULL,
    parent_response_id TEXT,
    channel TEXT NOT NULL,
    details TEXT NOT NULL,
    created_at REAL NOT NULL,
    pending_calls BLOB NOT NULL,
    pending_hash BLOB NOT NULL,
    item_count INTEGER NOT NULL,
    items_hash BLOB NOT NULL,
    depth INTEGER NOT NULL,
    checkpoint INTEGER NOT NULL,
    delta BLOB NOT NULL,
    UNIQUE (response_id, conversation)
);
CREATE INDEX responses_chat_turns_by_depth ON responses_chat_turns (conversation, depth);
CREATE TABLE responses_chat_checkpoints (
    checkpoint INTEGER PRIMARY KEY AUTOINCREMENT,
    conversation INTEGER NOT NULL,
    depth INTEGER NOT NULL,
    state BLOB NOT NULL
);
CREATE TABLE responses_chat_items (
    conversation INTEGER NOT NULL,
    first INTEGER NOT NULL,
    count INTEGER NOT NULL,
    dictionary INTEGER,
    data BLOB NOT NULL,
    UNIQUE (conversation, first)
);
CREATE TABLE responses_chat_sessions (
    conversation INTEGER NOT NULL,
    response_id TEXT NOT NULL,
    parent_response_id TEXT,
    channel TEXT NOT NULL,
    details TEXT NOT NULL,
    created_at REAL NOT NULL,
    pending_calls BLOB NOT NULL,
    pending_hash BLOB NOT NULL,
    item_count INTEGER NOT NULL,
    items_hash BLOB NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (response_id, conversation)
);
CREATE TABLE responses_chat_marks (
    key BLOB NOT NULL,
    conversation INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (key, conversation)
) WITHOUT ROWID;
CREATE TABLE responses_chat_blobs (
    sha256 TEXT NOT NULL,
    conversation INTEGER NOT NULL,
    PRIMARY KEY (sha256, conversation)
) WITHOUT ROWID
"""
migrations = sql_migrations("sessions", format_1=_FORMAT_1)
