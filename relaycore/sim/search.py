"""DeepSeek's search and fetch endpoints over a few given pages, with the limits that its guide states."""

from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from relaycore.sim.script import Json, Rejection, Reply, Request, json_reply

_LONGEST_QUERY, _MOST_RESULTS, _LONGEST_URL = 128, 50, 8192
_OPERATORS = ("site:", "lang:", "after:", "before:")


class Search:
    def __init__(self, pages: Mapping[str, str]) -> None:
        """`pages` is Markdown by URL. A page's first line is its title."""
        self.pages = pages

    @property
    def paths(self) -> dict[tuple[str, str], Callable[[Request], Reply]]:
        """The endpoints' handlers by path, for a server's `other_paths`."""
        return {("POST", "/tools/search"): self.search, ("POST", "/tools/fetch"): self.fetch}

    def search(self, request: Request) -> Reply:
        query, count = request.body.get("query"), request.body.get("count", 10)
        if not (isinstance(query, str) and query.strip() and len(query) <= _LONGEST_QUERY):
            return Rejection(f"query must have 1 to {_LONGEST_QUERY} characters").reply()
        if not (isinstance(count, int) and 1 <= count <= _MOST_RESULTS):
            return Rejection(f"count must be from 1 to {_MOST_RESULTS}").reply()
        words = [word.lower() for word in query.split() if word != "OR" and not word.startswith(_OPERATORS)]
        results = [
            self._result(url, bool(request.body.get("need_content")))
            for url, page in self.pages.items()
            if any(word in page.lower() for word in words)
        ]
        return json_reply({"results": results[:count]})

    def fetch(self, request: Request) -> Reply:
        url = str(request.body.get("url"))
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or len(url) > _LONGEST_URL:
            return Rejection("url must be an HTTP or HTTPS address with no user").reply()
        if url not in self.pages:
            return Rejection("failed to fetch", status=404).reply()
        return json_reply({"title": self.pages[url].partition("\n")[0], "content": self.pages[url]})

    def _result(self, url: str, with_content: bool) -> Json:
        title, _, text = self.pages[url].partition("\n")
        return {
            "title": title,
            "url": url,
            "snippet": text[:40],
            "summary": text[:200],
            "content": self.pages[url] if with_content else "",
            "site_name": urlsplit(url).hostname,
            "date": "",
            "rerank_score": 1.5,
        }
