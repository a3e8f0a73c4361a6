"""`routes.db`: how each thread was routed, to guard it against a route that has vanished.

A route that the user has changed or added is followed. One that applies only because another has vanished is not.
"""

import asyncio
import glob
import json
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from relaycore.config.routing.routes import Destination, Route, Router, ThreadRoute
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.items import digest
from storage import StorageError
from storage.database import Database, sql_migrations

logger = logging.getLogger("relaycore")

_MOST_ROWS = 100_000
_DEFAULT_CHANNELS = ("openai", "chatgpt")

_FORMAT_1 = "CREATE TABLE routings (thread TEXT, model TEXT, routing TEXT, UNIQUE (thread, model))"
migrations = sql_migrations("routes", format_1=_FORMAT_1)


class RouteSnapshot(NamedTuple):
    """How the settings routed a model at one time."""

    model: str
    channel: str
    upstream_model: str
    addresses: list[str]
    """A hash of each target's host and port."""
    route: str
    """The route that matched, if any."""
    later_routes: list[str]
    """The routes that matched too, and would take over if it vanished."""
    own_channels: list[str]
    """The names of the targets' channels that the user defined."""

    @classmethod
    def of(cls, router: Router, model: str, options: Sequence[Destination], chosen: Destination) -> "RouteSnapshot":
        first, *later = [_name_of(one) for one in router.routes if fnmatchcase(model, one.pattern)] or [""]
        own = [one.channel.name for one in options if one.channel.name in router.own_names and not one.channel.provider]
        addresses = [_address_of(one) for one in options]
        return cls(model, chosen.channel.name, chosen.model, addresses, first, [x for x in later if x != first], own)

    def is_elsewhere(self, options: Sequence[Destination]) -> bool:
        return any(_address_of(one) not in self.addresses for one in options)

    def marked_lost(self, router: Router) -> "RouteSnapshot":
        """Return a copy that lists the model's route in `router` among `later_routes`, so that it counts as lost."""
        route = router.route_for(self.model)
        return self._replace(later_routes=[*self.later_routes, _name_of(route)]) if route else self

    def is_lost(self, router: Router) -> bool:
        route = router.route_for(self.model)
        if route and route in router.own_routes:
            return _name_of(route) in self.later_routes and route.pattern != self.model
        has_lost_route = self.route not in ("", _name_of(route) if route else "")
        return has_lost_route or not router.own_names.issuperset(self.own_channels)


class LostRouteGuard:
    """Refuses a thread whose route is gone. It ignores owners, so that a new login does not free a thread."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._database = Database(home / "routes.db", migrations)
        self._disk = ThreadPoolExecutor(1, "relaycore-routes")
        self._recent: LRUCache[tuple[str, str], RouteSnapshot] = LRUCache(4096)

    def keep(self, thread: str, routing: RouteSnapshot) -> None:
        """Store a routing if it is new, without waiting for the disk."""
        if self._recent.get((thread, routing.model)) != routing:
            self._recent[thread, routing.model] = routing
            self._disk.submit(self._write, thread, routing)

    async def check(
        self, settings: Settings, threads: Iterable[str], model: str, options: Sequence[Destination]
    ) -> bool:
        """Return whether a thread or one of its ancestors is known. Raises a `RelayError` if its route is gone."""
        for thread in filter(None, threads):
            if routing := self._recent.get((thread, model)) or await self._load(thread, model):
                if routing.is_elsewhere(options):
                    routing = await self._load(thread, model) or routing  # `relaycore remove` may have changed it.
                if routing.is_elsewhere(options) and routing.is_lost(settings.router):
                    raise lost_route_error(settings, model, routing.channel, options[0])
                return True
        return False

    async def last_route(self, thread: str) -> ThreadRoute | None:
        """Return a thread's newest route, for when the session log is off or knows it under another login."""
        routing = await self._load(thread, None)
        return ThreadRoute(routing.model, routing.channel, routing.upstream_model) if routing else None

    def read(self, thread: str, model: str | None) -> RouteSnapshot | None:
        """Read a thread's routing from the disk: with no model, its newest."""
        if not self._database.path.exists():
            return None
        query = "SELECT routing FROM routings WHERE thread = ? AND model = coalesce(?, model) ORDER BY rowid DESC"
        try:
            with self._database.reading() as connection:
                row = connection.execute(query, (digest(thread, 32), model)).fetchone()
        except StorageError as error:
            logger.warning("the routes of earlier turns cannot be read: %s", error)
            return None
        return RouteSnapshot(**json.loads(row[0])) if row else None

    def mark_routes_lost(self, channel: str, before: Router, after: Router) -> None:
        """Mark the threads that only this channel served, so that they are refused and not rerouted.

        Raises `StorageError`.
        """
        if not self._database.path.exists():
            return
        with self._database.writing() as connection:
            query = "SELECT rowid, routing FROM routings WHERE json_extract(routing, '$.channel') = ?"
            for row, stored in connection.execute(query, (channel,)).fetchall():
                routing = RouteSnapshot(**json.loads(stored))
                if is_only_target(before, routing.model, channel) and routing.is_elsewhere(
                    after.destinations(routing.model)
                ):
                    marked = json.dumps(routing.marked_lost(after)._asdict())
                    connection.execute("UPDATE routings SET routing = ? WHERE rowid = ?", (marked, row))

    def close(self) -> None:
        self._disk.shutdown()
        self._database.close()

    async def _load(self, thread: str, model: str | None) -> RouteSnapshot | None:
        return await asyncio.wrap_future(self._disk.submit(self.read, thread, model))

    def _write(self, thread: str, routing: RouteSnapshot) -> None:
        row = digest(thread, 32), routing.model, json.dumps(routing._asdict())
        try:
            with self._database.writing() as connection:
                connection.execute("INSERT OR REPLACE INTO routings VALUES (?, ?, ?)", row)
                connection.execute("DELETE FROM routings WHERE rowid <= last_insert_rowid() - ?", (_MOST_ROWS,))
        except StorageError as error:
            logger.warning("the state folder cannot be written: %s", error)


def is_only_target(router: Router, model: str, channel: str) -> bool:
    return all(one.channel.name == channel for one in router.destinations(model))


def check_logged_route(settings: Settings, last: ThreadRoute, model: str, options: Sequence[Destination]) -> None:
    """Raise if the route is gone for a thread that only the session log knows, by its channel's name."""
    names = (*_DEFAULT_CHANNELS, *(one.channel.name for one in options))
    if last.client_model == model and last.channel not in names and not settings.router.route_for(model):
        raise lost_route_error(settings, model, last.channel, options[0])


def lost_route_error(settings: Settings, model: str, earlier: str, now: Destination) -> RelayError:
    name = now.channel.name if now.channel.name in settings.router.channels else "CHANNEL"
    route = f"{glob.escape(model)}={name}" + (f":{now.model}" if now.model != model else "")
    return RelayError(
        f"Nothing was sent. This thread's model {model} went to channel {earlier}, and the settings for that are gone, "
        f"so the thread would now go to {now.channel.url}. Put them back in {settings.conf}, or choose another model. "
        f"To send it there all the same, make this the first relay_route: {route}",
        "route_lost",
    )


def _name_of(route: Route) -> str:
    return f"{route.pattern}={','.join(channel.name for channel, _ in route.targets)}"


def _address_of(destination: Destination) -> str:
    return digest(str(destination.channel.address))
