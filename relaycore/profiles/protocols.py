"""The keys that say how an upstream speaks Chat Completions or Messages. docs/protocols.md describes each."""

from relaycore.profiles.section import Section


class ChatForm(Section):
    pass


class MessagesForm(Section):
    pass
