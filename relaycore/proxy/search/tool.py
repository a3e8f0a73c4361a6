"""Answer one call of Codex's web tool by searches and fetches, with an output that Codex need not cut."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import orjson
from cachetools import TTLCache
from pydantic import ValidationError

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import KEY_HEADERS, ClientIdentity
from relaycore.config.routing.keys import Keys
from relaycore.core.wire.errors import NO_ENDPOINT_STATUSES, RelayError, read_error
from relaycore.core.wire.items import Json, is_json_object, json_or_none
from relaycore.profiles.schema import Web
from relaycore.proxy.search.request import (
    FindCommand,
    OpenCommand,
    SearchQuery,
    SearchRequest,
    domain_of,
    host_of,
    is_public,
    is_public_domain,
    is_within,
    without_private_hosts,
)
from relaycore.proxy.transport import WholeReply, fetch_whole
from relaycore.proxy.turn.ports import JSON, ClientReply, IncomingRequest, Post, Transport, TransportError, post_to
from relaycore.records.journal import JournalEntry

_LONGEST_LINE = 300
_SHORTEST_SUMMARY = 200
_MAX_PER_KIND = 4
_CACHE_CHARACTERS, _CACHE_SECONDS = 8_000_000, 3600
_SMALLEST_ENTRY = 1000
_DEFAULT_TOKENS, _MAX_TOKENS = 2500, 10_000
_BYTES_PER_TOKEN = 3.5
"""Codex counts four bytes to a token. The lower figure leaves room for headings."""
_MAX_DAYS = 36_500
_HOW_TO_GO_LIVE = 'The user can allow that with web_search = "live" in Codex\'s config.toml.'
_SEARCH_SECONDS, _SECONDS_FOR_OPENAI = 30, 300


class SearchResult(NamedTuple):
    title: str
    url: str
    date: str
    summary: str


class Page(NamedTuple):
    url: str
    title: str
    text: str
    is_fetched: bool
    """Whether the page was fetched live. If not, it is the search index's copy."""

    def lines(self) -> list[str]:
        """Return the page's lines. Long ones are split, so that every part can be reached by its number."""
        given = filter(str.strip, self.text.splitlines())
        return [line[start : start + _LONGEST_LINE] for line in given for start in range(0, len(line), _LONGEST_LINE)]

    def heading(self) -> str:
        source = "" if self.is_fetched else " (the search index's copy)"
        return f"{_one_line(self.title, _LONGEST_LINE)}\n{self.url}{source}".lstrip()


def results_text(query: str, results: list[SearchResult], max_bytes: int) -> str:
    if not results:
        return f"No results for: {query}"
    share = max(max_bytes // len(results), _SHORTEST_SUMMARY)
    entries = []
    for result in results:
        heading = f"\n{_one_line(result.title, _LONGEST_LINE)} {_one_line(result.date, 30)}".rstrip()
        heading += f"\n{result.url}\n"
        entries.append(heading + _one_line(result.summary, max(share - len(heading.encode()), _SHORTEST_SUMMARY)))
    return "\n".join([f"Results for: {query}", *_fitting(entries, max_bytes)])


def page_text(page: Page, first: int, max_bytes: int) -> str:
    lines = page.lines()
    if first >= len(lines):
        return f"{page.heading()}\nThis page has {len(lines)} lines, numbered from 0."
    shown = _fitting([f"L{number}: {line}" for number, line in enumerate(lines[first:], first)], max_bytes)
    following = first + len(shown)
    more = [f"[{len(lines) - following} more lines; open it with lineno {following}.]"] if lines[following:] else []
    return "\n".join([page.heading(), *shown, *more])


def matches_text(page: Page, pattern: str, max_bytes: int) -> str:
    lines, wanted = page.lines(), pattern.casefold()
    found = []
    for number, line in enumerate(lines):
        # A match may run on into the next line.
        joined = "".join(lines[number : number + 2]).casefold()
        if 0 <= joined.find(wanted) < len(line.casefold()):
            found.append(f"L{number}: {line}")
    return "\n".join([page.heading(), f"Lines that have {pattern!r}: {len(found)}", *_fitting(found, max_bytes)])


def _fitting(lines: list[str], max_bytes: int) -> list[str]:
    """Return the leading lines that fit, and at least one."""
    for count, line in enumerate(lines):
        max_bytes -= len(line.encode()) + 1
        if max_bytes < 0:
            return lines[: max(count, 1)]
    return lines


def _one_line(text: str, size: int) -> str:
    whole = " ".join(text.split()).encode()
    return whole.decode() if len(whole) <= size else whole[: size - 3].decode(errors="ignore") + "..."


type WebOperation = Literal["search", "fetch"]
type PostDocument = Callable[[WebOperation, str, Json], Awaitable[Json]]
"""Posts a document to a path of the upstream's, and gives its answer. Raises `SearchError`."""
type PageCache = TTLCache[tuple[str, str], Page]
"""Pages by thread and URL, so that reading more of one needs no new fetch."""


class SearchError(Exception):
    """A search or fetch failed. The message is written for the model."""


def new_page_cache() -> PageCache:
    return TTLCache(_CACHE_CHARACTERS, _CACHE_SECONDS, getsizeof=_size)


def _size(page: Page) -> int:
    return min(len(page.text) + len(page.url) + len(page.title) + _SMALLEST_ENTRY, _CACHE_CHARACTERS)


class WebToolCall:
    """Runs the commands of one call. `ask` sends each search or fetch."""

    def __init__(self, request: SearchRequest, web: Web, ask: PostDocument, pages: PageCache, thread: str) -> None:
        self._commands, self._settings = request.commands, request.settings
        self._web, self._ask, self._pages, self._thread = web, ask, pages, thread
        self._bytes = int(min(request.max_output_tokens or _DEFAULT_TOKENS, _MAX_TOKENS) * _BYTES_PER_TOKEN)
        self._fetches: dict[str, asyncio.Future[Page]] = {}

    async def output(self) -> str:
        commands = self._commands
        # The tool's description tells the model to cancel a call by sending an empty query.
        queries = [query for query in commands.search_query or () if query.q.strip()]
        readings = [*(commands.open or ()), *(commands.find or ())]
        notes = []
        if names := commands.unsupported:
            notes.append(f"Not available: {', '.join(names)}. Use search_query, or open or find with a URL as ref_id.")
        if max(len(queries), len(readings)) > _MAX_PER_KIND:
            notes.append(f"Only the first {_MAX_PER_KIND} queries and the first {_MAX_PER_KIND} pages were taken.")
        queries, readings = queries[:_MAX_PER_KIND], readings[:_MAX_PER_KIND]
        max_bytes = self._bytes // max(len(queries) + len(readings), 1)
        # Searches come first, since they may bring the pages.
        searched = await asyncio.gather(*(self._search(query, max_bytes) for query in queries))
        read = await asyncio.gather(*(self._read(reading, max_bytes) for reading in readings))
        if searched:
            notes.append("To read a result, open it with its URL as ref_id.")
        return "\n\n".join([*searched, *read, *notes]) or "Nothing was asked for."

    async def _search(self, query: SearchQuery, max_bytes: int) -> str:
        form, text = self._web.search, self._query_text(query)
        if not text:
            return "Nothing was searched: private hosts cannot be searched, and their names are not sent."
        try:
            listed = (await self._ask("search", form.path, {**form.set, form.query: text})).get(form.results)
            if not isinstance(listed, list):
                raise SearchError(f"its answer has no list of {form.results}")
        except SearchError as error:
            return f"The search for {text!r} failed: {error}"
        results = []
        for found in listed:
            url = _text(found, form.url)
            is_wanted = not query.domains or is_within(url, query.domains)
            if host_of(url) and is_wanted and self._settings.filters.allow(url):
                title, content = _text(found, form.title), _text(found, form.content)
                summary = _text(found, *form.summary) or content
                results.append(SearchResult(title, url, _text(found, form.date), summary))
                self._pages[self._thread, _address(url)] = Page(url, title, content or summary, is_fetched=False)
        return results_text(text, results, max_bytes)

    def _query_text(self, query: SearchQuery) -> str:
        """Build the query to send, which the output shows. It is empty if the query is only about private hosts.

        Filters are added only while they fit the upstream's limit on length.
        """
        form = self._web.search
        text = " ".join(without_private_hosts(query.q).split())[: form.longest_query]
        wanted = [*filter(None, map(domain_of, query.domains or self._settings.filters.allowed_domains or ()))]
        domains = [*filter(is_public_domain, wanted)]
        if not text or (wanted and not domains):
            return ""
        if not form.operators:
            return text
        operators = [" OR ".join(f"site:{domain}" for domain in domains)]
        if query.recency:
            operators.append(f"after:{datetime.now(UTC) - timedelta(min(query.recency, _MAX_DAYS)):%Y-%m-%d}")
        for operator in filter(None, operators):
            if form.longest_query is None or len(text) + len(operator) < form.longest_query:
                text += f" {operator}"
        return text

    async def _read(self, reading: OpenCommand | FindCommand, max_bytes: int) -> str:
        is_continuing = isinstance(reading, FindCommand) or bool(reading.lineno)
        try:
            page = await self._page(_address(reading.ref_id), is_continuing)
        except SearchError as error:
            return f"{reading.ref_id[:200]} was not opened: {error}"
        if isinstance(reading, FindCommand):
            return matches_text(page, reading.pattern, max_bytes)
        return page_text(page, reading.lineno or 0, max_bytes)

    async def _page(self, url: str, is_continuing: bool) -> Page:
        if not is_public(host_of(url)):
            raise SearchError("ref_id must be the URL of a public page, with no user name in it.")
        if not self._settings.filters.allow(url):
            raise SearchError("the user's settings do not allow this domain.")
        cached, mode = self._pages.get((self._thread, url)), self._settings.mode
        if cached and (mode == "cached" or not self._web.fetch or (cached.is_fetched and is_continuing)):
            return cached
        if not self._web.fetch:
            raise SearchError("only the results of a recent search can be opened.")
        if not cached and mode != "live":
            raise SearchError(f"it is not a result of a recent search, and others are not fetched. {_HOW_TO_GO_LIVE}")
        if url not in self._fetches:
            self._fetches[url] = asyncio.ensure_future(self._fetch(url))
        try:
            return await self._fetches[url]
        except SearchError:
            if cached and not cached.is_fetched:
                return cached
            raise

    async def _fetch(self, url: str) -> Page:
        form = self._web.fetch
        assert form
        found = await self._ask("fetch", form.path, {form.url: url})
        if not (content := _text(found, form.content)):
            raise SearchError("no text came back.")
        page = self._pages[self._thread, url] = Page(url, _text(found, form.title), content, is_fetched=True)
        return page


def _address(url: str) -> str:
    return url.strip().partition("#")[0]


def _text(found: object, *fields: str) -> str:
    """Return the text of the first of these fields that has any."""
    values = map(found.get, fields) if isinstance(found, dict) else ()
    return next((value for value in values if isinstance(value, str) and value.strip()), "")


class SearchContext(NamedTuple):
    """What the relay needs for requests of its own."""

    transport: Transport
    report: Callable[[JournalEntry], None]
    pages: PageCache


@dataclass
class SearchRequestHandler:
    """Answers one `POST /alpha/search`, which Codex sends when a model calls its web tool, and reports each request."""

    context: SearchContext
    keys: Keys
    channel: Channel
    """The search channel, which `relay_search` names."""
    headers: Mapping[str, str]
    addressed: Sequence[Channel]
    thread: str
    body: Json

    def __post_init__(self) -> None:
        self._client = ClientIdentity.from_headers(self.headers)
        self._redactor = self.keys.redactor(self._client.key, self._client.chatgpt_account)

    async def answer(self, own: Post | None) -> ClientReply:
        """Send `own`, if given, to the thread's upstream. If that has no search endpoint, use the search channel."""
        try:
            if own:
                reply = await self._send("search", own, _SECONDS_FOR_OPENAI, may_lack_it=True)
                if reply.status not in NO_ENDPOINT_STATUSES:
                    return ClientReply(reply.status, JSON, self._redactor(reply.content))
            request, web = SearchRequest.model_validate(self.body), self.channel.profile.web
            assert web  # Loading the settings checked that the search channel has `web`.
            thread = f"{self._client.owner} {self.thread}"
            output = await WebToolCall(request, web, self._ask, self.context.pages, thread).output()
        except SearchError as error:
            output = f"The search failed: {error}"
        except ValidationError as errors:
            first = errors.errors(include_input=False)[0]
            output = f"Nothing was searched. {'.'.join(map(str, first['loc']))}: {first['msg']}"
        # Codex would send a failure again four times, and then show it as a status.
        return ClientReply(200, JSON, self._redactor(orjson.dumps({"output": output})))

    async def _ask(self, kind: WebOperation, path: str, document: Json) -> Json:
        """Ask the search channel. The client's key goes along only if the client itself asked for that host."""
        channel = self.channel
        given, addressed = (self.headers, self.addressed) if channel in self.addressed else ({}, ())
        try:
            credential = await self.keys.credential_when_ready(channel, ClientIdentity.from_headers(given), addressed)
        except RelayError as error:
            self.context.report(self._entry(kind, channel, "refused", str(error)))
            raise SearchError(str(error)) from None
        headers = {"user-agent": "relaycore"} | {name: given[name] for name in KEY_HEADERS if name in given}
        path = f"{channel.path.removesuffix('/v1')}/{path.lstrip('/')}"
        post = post_to(channel, credential, path, IncomingRequest(headers), orjson.dumps(document))
        reply = await self._send(kind, post, _SEARCH_SECONDS)
        if reply.status == 401:
            self.keys.forget(channel)
        if reply.status >= 300:
            raise SearchError(f"{channel.name} answered {reply.status}: {read_error(reply.content).message[:300]}")
        if not isinstance(found := json_or_none(reply.content), dict):
            raise SearchError(f"{channel.name} did not answer with a JSON object.")
        return found

    async def _send(self, kind: WebOperation, post: Post, seconds: int, may_lack_it: bool = False) -> WholeReply:
        """Send a request and report it. The journal gets none of the upstream's words, which may repeat the query."""
        began_at, start = time.time(), time.monotonic()

        def report(status: int, error: str) -> None:
            entry = self._entry(kind, post.channel, "error" if error else "completed", error)
            self.context.report(replace(entry, time=began_at, status=status, seconds=time.monotonic() - start))

        try:
            reply = await fetch_whole(self.context.transport, post, seconds)
        except TransportError as error:
            report(0, message := self._redactor.text(f"{post.channel.name} gave no answer: {error}"))
            raise SearchError(message) from None
        if reply.status < 300:
            is_object = is_json_object(reply.content)
            report(reply.status, "" if is_object else f"the {kind} was not answered with a JSON object")
        elif not (may_lack_it and reply.status in NO_ENDPOINT_STATUSES):
            report(reply.status, f"the {kind} was answered with {reply.status}")
        return reply

    def _entry(self, kind: WebOperation, channel: Channel, ending: str, error: str) -> JournalEntry:
        where = self.thread[:200], channel.name, self.body["model"][:200]
        return JournalEntry(secrets.token_hex(4), time.time(), *where, label=kind, ending=ending, error=error)
