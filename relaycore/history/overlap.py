"""Some clients name a previous response and send its call, or the whole transcript, again."""

from collections import Counter

from relaycore.wire.items import Json, is_from_model, text_of, type_of


def without_repeats(stored: list[Json], new: list[Json]) -> list[Json]:
    """The same list if nothing is repeated. Only the model's own items prove a repeat: a user may say a thing twice."""
    if not any(map(is_from_model, new)):
        return new
    known = Counter(map(_identity, stored))
    repeated = [at for at, item in enumerate(new) if is_from_model(item) and _identity(item) in known]
    if not repeated:
        return new
    kept = []
    for item in new[: repeated[-1] + 1]:
        if known[identity := _identity(item)] > 0:
            known[identity] -= 1
        else:
            kept.append(item)
    return kept + new[repeated[-1] + 1 :]


def _identity(item: Json) -> tuple[object, ...]:
    """What survives a client's own way of writing an item back."""
    kind = type_of(item)
    if kind == "reasoning" and item.get("id"):
        return kind, item["id"]
    if item.get("call_id"):
        return kind, item["call_id"]
    text = text_of(item.get("content")) or text_of(item.get("summary"))
    return kind, item.get("role"), text or item.get("id")
