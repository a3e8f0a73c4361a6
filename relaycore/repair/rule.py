"""What a rule is: its facts, and the hooks through which it acts."""

from relaycore.repair.change import RuleFacts
from relaycore.repair.run import Run
from relaycore.wire.items import Json

NO_REASONING = "The `reasoning_text` in the thinking mode must be passed back to the API."
UNANSWERED = "No tool output found for tool call <id>."
WRONG_SHAPE = "Failed to deserialize the JSON body into the target type: <detail>"
NO_SUCH_ITEM = "<start>did not match any variant of untagged enum ModelInput"
BEHIND_200 = "200, but the model never sees it"

IN_ROUNDS: Json = {"order": "rounds"}
PLAIN_FUNCTIONS: Json = {"refuses": {"tools": ["namespace"]}}


class Rule(RuleFacts):
    """A rule is a subclass, and is never instantiated. It overrides the hooks that it needs, which run in this order.

    Rules that cannot act alone, such as those of order, have no hooks: their pass asks `Run.use` where they apply.
    A hook gives back the object that it was given if there is nothing to change.
    """

    @classmethod
    def request(cls, body: Json, run: Run) -> Json:
        """The request's own fields, before its tools and history."""
        return body

    @classmethod
    def tool(cls, definition: Json, run: Run) -> Json:
        """One function's definition, wherever it is declared."""
        return definition

    @classmethod
    def history(cls, items: list[Json], run: Run) -> list[Json]:
        """The whole history, on every turn. Items keep their positions, so one that goes becomes `OMITTED`."""
        return items

    @classmethod
    def item(cls, item: Json, run: Run) -> Json | None:
        """One item, once for the life of a thread. None leaves it out."""
        return item

    @classmethod
    def arranged(cls, items: list[Json], run: Run) -> list[Json]:
        """A segment of the history, in its final order."""
        return items

    @classmethod
    def finish(cls, body: Json, run: Run) -> Json:
        """The request as it is about to be sent."""
        return body
