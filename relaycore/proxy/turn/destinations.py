"""Chooses which of a model's destinations serves a request."""

import asyncio
import time
from collections.abc import Callable

from relaycore.config.routing import side_jobs
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.routes import Destination, ThreadRoute
from relaycore.config.settings import Settings
from relaycore.core.wire.errors import RelayError
from relaycore.proxy.history.store import HistoryStore
from relaycore.proxy.turn.planner import ClientRequest, Plan
from relaycore.proxy.turn.threads import SeenTurn, ThreadStore
from relaycore.proxy.turn.turn import Turn
from relaycore.records.routes import RouteSnapshot, check_logged_route

# Codex starts a title or a consolidation at the same moment as the turn that causes it, and either can arrive first.
_WAIT_SECONDS = 4
_JUST_NOW_SECONDS = 30
_OF_MEMORIES = "-memories"
_GONE = "(gone)"


def own_thread(request: ClientRequest) -> str:
    """Return a request's thread. An extraction of memories gets its own, so that it leaves the open thread alone."""
    return request.thread + _OF_MEMORIES if request.side_job == "extraction" else request.thread


class DestinationChooser:
    """Chooses among a route's targets, so that a thread and its side jobs stay with one upstream."""

    def __init__(self, settings: Settings, threads: ThreadStore, history: HistoryStore) -> None:
        self._settings, self._history = settings, history
        self._affinity, self._guard = threads.affinity, threads.route_guard

    async def choose(
        self, request: ClientRequest, options: list[Destination]
    ) -> tuple[Destination, ThreadRoute | None]:
        """Return the destination, and the thread's earlier route if that decided it.

        Raises a `RelayError` if the thread has lost its route.
        """
        if request.side_job and self._settings.router.is_codex_model(request.body["model"], options):
            return await self._for_side_job(request, options[0])
        client, owner, thread, metadata = request.client, request.owner, request.thread, request.metadata
        model = request.body["model"]
        threads = [thread, metadata.parent or client.parent_thread]
        if not client.thread and (previous := request.body.get("previous_response_id")):
            threads = [await self._history.thread_of(owner, previous)]
        try:
            await self._check_route(request, threads, options)
        except RelayError:
            # Record the refused turn, so that the title job that quotes it is refused too.
            gone = ThreadRoute(model, _GONE, model, thread=metadata.forked_from or thread)
            self._affinity.record_turn(owner, thread, gone, side_jobs.typed_texts(request.body), is_users=False)
            raise
        last = await self._binding_route(request, threads) if len(options) > 1 else None
        kept = (one for one in options if last and (one.channel.name, one.model) == (last.channel, last.upstream_model))
        chosen = next(kept, options[0])
        if client.thread and not request.side_job and not metadata.parent:
            route = ThreadRoute(model, chosen.channel.name, chosen.model, thread=thread)
            typed = side_jobs.typed_texts(request.body)
            self._affinity.record_turn(owner, thread, route, typed, is_users=metadata.source == "user")
        return chosen, last

    def bind_thread(self, turn: Turn, plan: Plan) -> None:
        """Bind the thread to the target of a new attempt."""
        model, thread = turn.client_model, plan.recalled.thread
        channel, upstream_model = plan.destination
        self._affinity.routes[turn.owner, thread] = ThreadRoute(model, channel.name, upstream_model, turn.detour)
        self._guard.keep(thread, RouteSnapshot.of(self._settings.router, model, turn.destinations, plan.destination))

    def thread_behind(self, plan: Plan) -> str:
        """Return the thread that a sub-agent or a side job works for, as far as that is known by now."""
        request, job = plan.request, plan.request.side_job
        if request.metadata.parent or job in (None, "review"):
            return request.metadata.parent
        if job == "extraction":
            return plan.recalled.thread.removesuffix(_OF_MEMORIES)
        seen = self._affinity.recent_turns(request.owner)
        if job == "title":
            quotes = side_jobs.quotes_in(request.body)
            seen = [one for one in seen if side_jobs.is_quoted(one.typed, quotes)]
        return seen[0].route.thread if seen else ""

    async def check(self, threads: list[str], model: str, destination: Destination) -> None:
        """Raise a `RelayError` if a thread would go to this destination only because its route is gone."""
        await self._guard.check(self._settings, threads, model, [destination])

    async def last_destination(self, owner: str, thread: str, model: str, default: Channel) -> Destination:
        """Return where a thread was last served, for its searches. Its model's route may name another target first."""
        options = self._settings.router.destinations(model, default)
        if not (last := await self._last_route(owner, thread)):
            return options[0]
        if not (destination := self._destination_of(last, options, default)):
            message = f"This thread's channel, {last.channel}, is gone; nothing was searched."
            raise RelayError(message, "unknown_channel")
        await self.check([thread], last.client_model, destination)
        return destination

    async def _check_route(self, request: ClientRequest, threads: list[str], options: list[Destination]) -> None:
        settings, model = self._settings, request.body["model"]
        is_known = await self._guard.check(settings, [*threads, request.metadata.forked_from], model, options)
        if is_known or settings.router.route_for(model):
            return
        if last := await self._history.route_of(request.owner, threads[0]):
            check_logged_route(settings, last, model, options)

    async def _binding_route(self, request: ClientRequest, threads: list[str]) -> ThreadRoute | None:
        """Return the first route found for these threads, or None if this request need not keep to it."""
        for thread in filter(None, threads):
            if last := await self._owners_route(request.owner, thread):
                return last if last.client_model == request.body["model"] and not _may_go_back(last, request) else None
        return None

    def _destination_of(self, last: ThreadRoute, options: list[Destination], default: Channel) -> Destination | None:
        """Return a route's destination. Its channel may be gone, or be that of another provider than the request's."""
        channels = (*(one.channel for one in options), default, *self._settings.router.channels.values())
        return next((Destination(one, last.upstream_model) for one in channels if one.name == last.channel), None)

    async def _owners_route(self, owner: str, thread: str) -> ThreadRoute | None:
        """Return where a thread was last served under this login, from memory or else from the session log."""
        return self._affinity.routes.get((owner, thread)) or await self._history.route_of(owner, thread)

    async def _last_route(self, owner: str, thread: str) -> ThreadRoute | None:
        if not thread:
            return None
        last = await self._owners_route(owner, thread) or await self._guard.last_route(thread)
        return last._replace(thread=thread) if last else None

    async def _for_side_job(self, request: ClientRequest, asked: Destination) -> tuple[Destination, ThreadRoute | None]:
        """Send a side job where the thread behind it is served."""
        if not (last := await self._route_behind(request)):
            return asked, None
        options = self._settings.router.destinations(last.client_model, asked.channel)
        served = self._destination_of(last, options, asked.channel) or options[0]
        is_openai = served.channel.profile.serves_codex_models
        if request.side_job == "extraction" and not is_openai:
            self._affinity.memory_routes[request.owner] = last
        if not await self._guard.check(self._settings, [last.thread], last.client_model, [served]) and last.channel:
            check_logged_route(self._settings, last, last.client_model, [served])
        return served._replace(model=request.body["model"]) if is_openai else served, last

    async def _route_behind(self, request: ClientRequest) -> ThreadRoute | None:
        owner, thread = request.owner, request.thread
        match request.side_job:
            case "review":
                parent = request.metadata.parent or request.client.parent_thread
                return await self._last_route(owner, parent) or await self._last_route(owner, thread)
            case "extraction" if rollout := side_jobs.rollout_in(request.body):
                if last := await self._last_route(owner, rollout[1]):
                    return last
                # Ask Codex's own files, since the session log may be off, or lack the thread under this login.
                model = await asyncio.to_thread(self._affinity.saved_model, *rollout)
                return ThreadRoute(model, "", model) if model else None
            case "extraction":
                return await self._own_or_latest(owner, thread.removesuffix(_OF_MEMORIES))
            case "title":
                return await self._for_title(owner, side_jobs.quotes_in(request.body))
            case _:
                return self._affinity.memory_routes.get(owner) or await self._own_or_latest(owner, thread)

    async def _own_or_latest(self, owner: str, thread: str) -> ThreadRoute | None:
        if last := await self._last_route(owner, thread):
            return last
        return next((turn.route for turn in await self._recent_turns(owner, lambda turn: True)), None)

    async def _for_title(self, owner: str, quotes: list[str]) -> ThreadRoute | None:
        if not quotes:
            return await self._own_or_latest(owner, "")
        seen = await self._recent_turns(owner, lambda turn: side_jobs.is_quoted(turn.typed, quotes))
        likely = [turn for turn in seen if side_jobs.is_quoted(turn.typed, quotes)]
        likely = likely[:1] or [turn for turn in seen[:1] if time.monotonic() - turn.time < _JUST_NOW_SECONDS] or seen
        routes = [turn.route for turn in likely]
        if len({route.channel for route in routes}) > 1:
            raise RelayError("No title is made, since it is not clear which thread's text this is.", "unknown_thread")
        return next(iter(routes), None)

    async def _recent_turns(self, owner: str, is_awaited: Callable[[SeenTurn], bool]) -> list[SeenTurn]:
        """Return the owner's recent turns, after a short wait for the one that has caused a side job."""
        start = time.monotonic()
        while True:
            seen = self._affinity.recent_turns(owner)
            has_come = any(turn.time > start - _WAIT_SECONDS and is_awaited(turn) for turn in seen)
            if has_come or time.monotonic() >= start + _WAIT_SECONDS:
                return seen
            await asyncio.sleep(0.05)


def _may_go_back(last: ThreadRoute, request: ClientRequest) -> bool:
    """Whether a thread may return to its first target: once its detour has expired, and only at a user's message."""
    until = (last.detour or {}).get("until")
    return until is not None and time.time() >= until and request.is_users_turn
