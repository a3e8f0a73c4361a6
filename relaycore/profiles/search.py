"""The keys that say how an upstream searches the web and fetches a page. docs/search.md describes each."""

from typing import Annotated

from pydantic import Field, JsonValue

from relaycore.profiles.section import Section


class SearchEndpoints(Section):
    path: str
    query: str = "query"
    set: dict[str, JsonValue] = {}
    longest_query: Annotated[int, Field(ge=1, strict=True)] | None = None
    operators: bool = False

    results: str = "results"
    title: str = "title"
    url: str = "url"
    date: str = "date"
    summary: tuple[str, ...] = ("summary", "snippet")
    content: str = "content"


class Fetch(Section):
    path: str
    url: str = "url"

    title: str = "title"
    content: str = "content"


class Web(Section):
    search: SearchEndpoints
    fetch: Fetch | None = None
