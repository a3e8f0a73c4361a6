"""Codex's web tool against the simulator, with no relay between."""

import asyncio
import json
import re

import pytest

from relaycore.profiles.library import built_in
from relaycore.proxy.search.request import SearchRequest
from relaycore.proxy.search.tool import SearchError, WebToolCall, new_page_cache
from relaycore.sim import Request
from relaycore.sim.search import Search

BIRDS, BIKES, LONG = "https://birds.example/pelican", "https://docs.bikes.example/a", "https://long.example/"
PAGES = {
    BIRDS: "Pelicans\nA pelican has a pouch.",
    BIKES: "Bicycles\nNo pelican has ridden one.",
    LONG: "鹈鹕\n" + "\n".join(f"第{number}行 " + "长" * 200 for number in range(300)),
}


class Web:
    def __init__(self):
        self.search, self.sent, self.pages = Search(dict(PAGES)), [], new_page_cache()

    async def ask(self, kind, path, document):
        self.sent.append(document.get("query") or document["url"])
        reply = self.search.paths["POST", path.removeprefix("v1")](Request(document))
        if reply.status != 200:
            raise SearchError(f"status {reply.status}")
        return json.loads(b"".join(reply.chunks))

    def run(self, access=True, thread="one", filters=None, **commands):
        settings = {"external_web_access": access, "filters": filters or {}}
        request = SearchRequest.model_validate({"commands": commands, "settings": settings, "max_output_tokens": 2500})
        output = asyncio.run(WebToolCall(request, built_in("deepseek").web, self.ask, self.pages, thread).output())
        assert len(output.encode()) <= 10_000
        return output


@pytest.fixture
def web():
    return Web()


@pytest.mark.parametrize(
    ("access", "result", "other"),
    [
        (False, "has a pouch", False),
        ("newer mode", "has a pouch", False),
        ("indexed", "Fresh", False),
        (True, "Fresh", True),
    ],
)
def test_each_mode_opens_only_what_it_allows(web, access, result, other):
    assert BIRDS in web.run(access, search_query=[{"q": "pouch"}])
    web.search.pages[BIRDS] = "Fresh"
    assert result in web.run(access, open=[{"ref_id": f"{BIRDS}#top"}])
    assert ("ridden" in web.run(access, open=[{"ref_id": BIKES}])) == other
    assert (BIKES in web.sent) == other
    assert ("Fresh" in web.run(access, thread="two", open=[{"ref_id": BIRDS}])) == other


def test_a_long_page_can_be_read_whole_for_one_fetch(web):
    text, line = "", 0
    while line is not None:
        output = web.run(open=[{"ref_id": LONG, "lineno": line}])
        text += "".join(re.findall(r"^L\d+: (.*)", output, re.MULTILINE))
        line = int(found[1]) if (found := re.search(r"lineno (\d+)", output)) else None
    assert text == PAGES[LONG].replace("\n", "")
    assert "L251: 第250行" in web.run(find=[{"ref_id": LONG, "pattern": "第250行"}])
    assert web.sent == [LONG]


def test_the_users_domains_hold_even_if_the_upstream_ignores_them(web):
    only = {"allowed_domains": ["bikes.example"]}
    output = web.run(filters=only, search_query=[{"q": "pelican", "domains": ["birds.example", "*.bikes.example"]}])
    assert BIKES in output
    assert BIRDS not in output
    for url in (BIRDS, "https://evilbikes.example/", "https://birds.example\\.bikes.example/"):
        assert "was not opened" in web.run(filters=only, open=[{"ref_id": url}])
    assert web.sent == ["pelican site:birds.example OR site:bikes.example"]


@pytest.mark.parametrize(
    "url",
    [
        "turn0search1",
        "file:///a",
        "https://me:pw@birds.example/",
        "http://localhost:9/",
        "http://127.0.0.1:9/",
        "http://[x",
    ],
)
def test_an_address_that_is_no_public_page_is_not_sent(web, url):
    assert "must be the URL of a public page" in web.run(open=[{"ref_id": url}])
    assert web.sent == []


def test_queries_are_fitted_to_the_upstream(web):
    queries = [{"q": "pouch " * 40, "recency": 3}, {"q": "pouch", "recency": 10**12}, {"q": " "}]
    assert "failed" not in web.run(search_query=queries)
    assert [len(web.sent[0]), bool(re.fullmatch(r"pouch after:\d{4}-\d\d-\d\d", web.sent[1]))] == [128, True]
    web.sent.clear()
    assert "Only the first 4" in web.run(search_query=[{"q": "长"}] * 50)
    assert len(web.sent) == 4


def test_one_command_that_fails_leaves_the_others(web):
    gone = "https://birds.example/gone"
    output = web.run(search_query=[{"q": "pouch"}], open=[{"ref_id": gone}], weather=[{"location": "Oslo"}])
    assert all(words in output for words in (BIRDS, f"{gone} was not opened: status 404", "Not available: weather"))
