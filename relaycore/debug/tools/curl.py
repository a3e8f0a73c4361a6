"""Write a request as a curl command for a POSIX shell, with a variable in place of each secret."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote_plus, urlsplit

from relaycore.config.routing.channels import Channel, is_sensitive
from relaycore.config.routing.credentials import REDACTED, ClientIdentity, Credential
from relaycore.config.routing.environment import relay_environment
from relaycore.config.routing.keys import Keys
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.tools.send import attempt_for
from relaycore.debug.tools.sent import SentRequest
from relaycore.proxy.turn.ports import IncomingRequest, Post, post_to
from relaycore.shell import quote

_ANY_KEY = "API_KEY"
"""Stands for a key that comes from a file, a command or the client."""
_LINE_CHARACTERS = 1000
"""Terminals cut very long lines, and bash takes minutes over one word of megabytes."""
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_MARK = secrets.token_hex(16)
"""Encloses a variable's name while a request is built, so that no secret is read, and no other `$` expands."""


def curl_command(sent: SentRequest, content: bytes, channel: Channel, saved: Exchange | None) -> tuple[str, list[str]]:
    """Return the command that posts `content` to a channel, and the variables that it needs.

    `saved` is the dump of the request as it was sent, whose headers, endpoint and query are then used.
    """
    credential = _credential(channel)
    post = attempt_for(sent, channel, credential).post
    arguments = list(_arguments(_as_saved(post, saved, credential) if saved else post))
    lines = (" ".join(map(_shell_word, words)) for words in arguments)
    command = f"{_printf(content)} |\n  curl -sS --no-buffer --globoff --data-binary @- " + " \\\n    ".join(lines)
    variables = (name for words in arguments for word in words for name in word.split(_MARK)[1::2])
    return command, list(dict.fromkeys(variables))


def _variable(name: str) -> str:
    return f"{_MARK}{name}{_MARK}"


def _shell_word(text: str) -> str:
    """Quote a text as one word of the shell, in which only the marked variables expand."""
    pieces = text.split(_MARK)
    return "".join(f'"${one}"' if at % 2 else quote(one, "posix") for at, one in enumerate(pieces) if one)


def _credential(channel: Channel) -> Credential:
    """Return the credential that the relay would use, with variables for its secrets."""
    environment = relay_environment()
    key_variables = sorted(channel.key_variables, key=lambda name: not environment.get(name, "").strip())[:1]
    if channel.key_file or channel.key_command:
        key_variables = [_ANY_KEY]
    channel = replace(channel, key_variables=tuple(key_variables), key_file=None, key_command=None, provider=None)
    keys = Keys([channel], {name: _variable(name) for name in (*key_variables, *channel.other_variables)})
    credential = keys.credential(channel, ClientIdentity())
    return replace(credential, key=_variable(_ANY_KEY)) if credential.key is None else credential


def _as_saved(post: Post, saved: Exchange, credential: Credential) -> Post:
    """Add a dump's headers, endpoint and query. The address stays the channel's, so no file decides where keys go."""
    url, channel = urlsplit(saved.url), post.channel
    path = urlsplit(post.url).path + ("/compact" if url.path.endswith("/responses/compact") else "")
    headers = {
        name: value for name, value in saved.headers.items() if _HEADER_NAME.fullmatch(name) and value.isprintable()
    }
    rebuilt = post_to(channel, credential, path, IncomingRequest(headers, query=url.query), b"")
    removed = {
        name: _variable(f"HEADER_{name.upper().replace('-', '_')}")
        for name, value in headers.items()
        if value == REDACTED or is_sensitive(name)
    }
    own = {name: value for name, value in post.headers.items() if name in removed or _MARK in value}
    return rebuilt._replace(headers={**rebuilt.headers, **removed, **own})


def _arguments(post: Post) -> Iterator[tuple[str, ...]]:
    address, _, query = post.url.partition("?")
    fields = query.split("&") if _MARK in query else []
    yield (address if fields else post.url,)
    # curl escapes the variable's value, which may hold `+` or `&`.
    for name, _, value in (field.partition("=") for field in fields):
        yield "--url-query", f"{name}={unquote_plus(value)}" if name[:1].isalnum() else f"+{name}={value}"
    for name, value in post.headers.items():
        yield "-H", f"{name}: {value}" if value else f"{name};"
    yield "-H", "expect:"  # Or curl would wait for `100 Continue` before it sends a large body.
    if post.channel.proxy == "none":
        yield "--noproxy", "*"
    elif proxy := post.channel.proxy:
        yield "--proxy", _variable("PROXY_URL") if "@" in proxy else proxy


def _printf(content: bytes) -> str:
    """Return a command that prints these bytes. Shells have `printf` built in, so no limit on arguments applies."""
    text = content.decode(errors="surrogateescape")
    pieces = [text[at : at + _LINE_CHARACTERS] for at in range(0, len(text), _LINE_CHARACTERS)]
    if not text.isprintable():
        doubled = (piece.replace("\\", "\\\\") for piece in pieces)
        pieces = ["".join(one if one.isprintable() else _octal(one) for one in piece) for piece in doubled]
    arguments = " \\\n".join(quote(piece, "posix") for piece in pieces)
    return f"printf {'%s' if text.isprintable() else '%b'} {arguments}"


def _octal(character: str) -> str:
    return "".join(f"\\0{byte:03o}" for byte in character.encode(errors="surrogateescape"))
