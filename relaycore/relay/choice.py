"""Which of a model's destinations serves this request."""

from relaycore.history.store import HistoryStore
from relaycore.routing.affinity import Affinity, ThreadRoute, choose, follows_parent
from relaycore.routing.credentials import Client
from relaycore.routing.routes import Destination, Router
from relaycore.wire.items import Json


async def choose_destination(
    router: Router,
    affinity: Affinity,
    history: HistoryStore,
    client: Client,
    owner: str,
    thread: str,
    body: Json,
    options: list[Destination],
) -> tuple[Destination, ThreadRoute | None]:
    """With the route that decided it: None if the thread has no target for this model yet."""
    model, previous = body["model"], body.get("previous_response_id")
    if follows_parent(router, model):
        threads = [client.parent_thread, thread]
    elif len(options) > 1:
        threads = [thread, client.parent_thread]
    else:
        return options[0], None
    if previous and not client.thread:
        threads = [await history.thread_of(owner, previous)]
    for candidate in filter(None, threads):
        if last := affinity.route_of(owner, candidate) or await history.route_of(owner, candidate):
            is_established = last.client_model == model or follows_parent(router, model)
            return choose(router, model, options, last), last if is_established else None
    return options[0], None
