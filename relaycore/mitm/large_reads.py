"""Read a client's request in larger pieces. mitmproxy takes each 64 KiB through all its layers, at 2 ms a megabyte."""

import asyncio
from contextlib import suppress
from functools import partial

from mitmproxy import connection, ctx

_PIECE_BYTES = 512 * 1024


def enable(client: connection.Client) -> None:
    """None of these names is public. Where one is missing, a large request only takes longer."""
    with suppress(AttributeError, KeyError):
        streams = ctx.master.addons.get("proxyserver").connections[client.id].transports[client]
        if type(reader := streams.reader) is asyncio.StreamReader:
            vars(reader).update(_limit=_PIECE_BYTES, read=partial(_read_more, reader))
            streams.writer.transport.max_size = _PIECE_BYTES


async def _read_more(reader: asyncio.StreamReader, _asked: int) -> bytes:
    return await asyncio.StreamReader.read(reader, _PIECE_BYTES)
