"""Ways to damage a sound stream. Each leaves at least one whole telling of every item, unless it is a `LOSS`."""

import json
import re


def _where(*endings):
    return lambda event: event["type"].endswith(endings)


def _drop(*endings):
    def damage(events, chance):
        share = chance.choice([0.5, 1])
        return [event for event in events if not (_where(*endings)(event) and chance.random() < share)]

    return damage


def _each(change):
    def damage(events, chance):
        for event in events:
            change(event, chance)
        return events

    return damage


def _items_in(event):
    return [event["item"]] if "item" in event else event.get("response", {}).get("output") or []


def _final(change):
    return _each(lambda event, chance: change(event["response"], chance) if _where("completed")(event) else None)


@_each
def changing_ids(event, chance):
    for holder, key in [(event, "item_id"), (event.get("response", {}), "id"), *((i, "id") for i in _items_in(event))]:
        if key in holder:
            holder[key] = f"x{chance.getrandbits(48)}"


@_each
def no_ids(event, _):
    event.pop("item_id", None)
    for item in _items_in(event):
        item.pop("id", None)


@_each
def one_id_for_all(event, _):
    for holder, key in [(event, "item_id"), *((item, "id") for item in _items_in(event))]:
        if key in holder:
            holder[key] = "same"


def _set(key, value):
    return _each(lambda event, _: event.update({key: value(event[key])}) if type(event.get(key)) is int else None)


def _unset(*keys):
    return _each(lambda event, _: [event.pop(key, None) for key in keys])


@_each
def hollow_closings(event, _):
    if _where("item.done")(event):
        event["item"] |= {key: type(value)() for key, value in event["item"].items() if key in _PAYLOADS}


_PAYLOADS = ("content", "summary", "arguments", "input")


@_each
def nameless_closings(event, _):
    if _where("item.done")(event) and "name" in event["item"]:
        event["item"] |= {"name": "", "call_id": ""}


@_each
def nameless_openings(event, _):
    if _where("item.added")(event) and "name" in event["item"]:
        event["item"]["name"] = ""


@_each
def short_closings(event, _):
    if _where("item.done")(event):
        for holder in (event["item"], *event["item"].get("content", ())):
            holder |= {key: holder[key][:-3] for key in ("text", "arguments", "input") if key in holder}


@_each
def arguments_as_objects(event, _):
    for holder in (event, *_items_in(event)):
        if isinstance(text := holder.get("arguments"), str) and text.endswith('"}'):
            holder["arguments"] = json.loads(text)


@_each
def content_as_strings(event, _):
    for item in _items_in(event):
        if item["type"] == "message" and isinstance(item["content"], list):
            item["content"] = "".join(part["text"] for part in item["content"])


def cumulative_deltas(events, _):
    so_far = ""
    for event in events:
        so_far = event["delta"] = so_far + event["delta"] if "delta" in event else ""
        if not so_far:
            del event["delta"]
    return events


def doubled_events(events, chance):
    return [json.loads(json.dumps(event)) for event in events for _ in range(chance.choice([1, 1, 2]))]


def openings_at_once(events, _):
    """Every item is opened before the first has any text."""
    opens = _where("created", "in_progress", "item.added")
    return sorted(events, key=lambda event: not opens(event))


def heartbeats(events, chance):
    return [one for event in events for one in [{"type": "ping"}] * (chance.random() < 0.2) + [event]]


_ALIASES = {"response.completed": "response.done", "response.output_text.delta": "response.text.delta"}
_ALIASES |= {"response.reasoning_text.delta": "response.reasoning.delta"}
_ALIASES |= {"response.output_item.done": "response_output_item_done"}

# Only one of each group is used at a time: two of them could destroy the last whole telling, or the last clue.
TELLINGS = {
    "no deltas": _drop(".delta"),
    "no closings": _drop(".done"),
    "no item closings": _drop("item.done"),
    "hollow closings": hollow_closings,
    "short closings": short_closings,
    "cumulative deltas": cumulative_deltas,
    "only the final output": lambda events, _: events[-1:],
}
NAMES = {
    "no openings": _drop("item.added"),
    "nameless closings": nameless_closings,
    "nameless openings": nameless_openings,
    "openings at once": openings_at_once,
}
IDS = {"changing ids": changing_ids, "no ids": no_ids, "one id for all": one_id_for_all}
INDEXES = {
    "no indexes": _unset("output_index", "content_index"),
    "all indexes 0": _set("output_index", lambda _: 0),
    "indexes from 1": _set("output_index", lambda index: index + 1),
    "wrong content index": _set("content_index", lambda _: 3),
    "indexes as strings": _set("output_index", str),
}
NUMBERS = {
    "no numbers": _unset("sequence_number"),
    "all numbers 0": _set("sequence_number", lambda _: 0),
    "doubled events": doubled_events,
}
FINALS = {
    "empty final output": _final(lambda response, _: response.update(output=[])),
    "no final output": _final(lambda response, _: response.pop("output")),
    "half a final output": _final(lambda response, _: response.update(output=response["output"][1:])),
}
ANY = {
    "no part openings": _drop("part.added"),
    "no created": _drop("created", "in_progress"),
    "no usage": _final(lambda response, _: response.pop("usage")),
    "arguments as objects": arguments_as_objects,
    "content as strings": content_as_strings,
    "heartbeats": heartbeats,
    "aliases": _each(lambda event, _: event.update(type=_ALIASES.get(event["type"], event["type"]))),
}


def _sse(template, **options):
    def write(event):
        return template.format(name=event["type"], data=json.dumps(event, **options))

    return lambda events: "".join(map(write, events))


def _untyped(events):
    pairs = ((event["type"], {key: value for key, value in event.items() if key != "type"}) for event in events)
    return "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in pairs)


def _many_lines(prefix):
    return lambda events: "".join("data: " + json.dumps(one, indent=1).replace("\n", prefix) + "\n\n" for one in events)


_usual = _sse("event: {name}\ndata: {data}\n\n", ensure_ascii=False)
FRAMINGS = {
    "usual": _usual,
    "CRLF": _sse("event: {name}\r\ndata: {data}\r\n\r\n"),
    "CR": _sse("event: {name}\rdata: {data}\r\r"),
    "BOM": lambda events: "\ufeff" + _usual(events),
    "no blank lines": _sse("event: {name}\ndata: {data}\n"),
    "only data, no blank lines": _sse("data:{data}\n"),
    "name last": _sse("data: {data}\nevent: {name}\n\n"),
    "blank lines to spare": _sse("\nevent: {name}\n\ndata: {data}\n\n\n"),
    "comments and ids": _sse(": hi\nid: 7\nevent: {name}\nretry: 1\ndata: {data}\n\n"),
    "type only in the name": _untyped,
    "doubled prefix": _sse("data: data: {data}\n\n"),
    "one line": lambda events: "data: " + "".join(map(json.dumps, events)) + "\n\n",
    "no line ends": _sse("data: {data}"),
    "NDJSON": _sse("{data}\n"),
    "one array": lambda events: json.dumps(events, indent=1),
    "many data lines": _many_lines("\ndata: "),
    "many bare lines": _many_lines("\n"),
    "encoded twice": lambda events: "".join(f"data: {json.dumps(json.dumps(event))}\n\n" for event in events),
    "raw tabs": lambda events: re.sub(r"(?<!\\)\\t", "\t", _usual(events)),
    "no last blank line": lambda events: _usual(events).rstrip(),
}
