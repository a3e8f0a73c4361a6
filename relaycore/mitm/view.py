"""A content view for mitmproxy and mitmweb: a request as a conversation, a stream as its items."""

from mitmproxy import contentviews, http

from relaycore.debug.conversation import show_answer, show_request
from relaycore.mitm.dumps import KEY, exchange_of
from relaycore.mitm.gate import is_turn


class ConversationView(contentviews.Contentview):
    name = "Relaycore"
    syntax_highlight = "yaml"

    def prettify(self, data: bytes, metadata: contentviews.Metadata) -> str:
        if not isinstance(flow := metadata.flow, http.HTTPFlow):
            raise ValueError("not an HTTP flow")
        if isinstance(metadata.http_message, http.Response):
            return show_answer(data)
        notes = flow.metadata.get(KEY, {})
        return show_request(exchange_of(flow, "").body(), notes.get("changes", []))

    def render_priority(self, data: bytes, metadata: contentviews.Metadata) -> float:
        return 2 if isinstance(metadata.flow, http.HTTPFlow) and is_turn(metadata.flow.request) else 0
