"""Read a profile's YAML file, and report errors with their line and key."""

from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import Json, without_nulls
from relaycore.core.wire.text import printable, suggestion
from relaycore.profiles.schema import Bounds, Errors, Kinds, Limits, Model, ModelSettings, Profile

MAX_FILE_BYTES = 256 * 1024
_MAX_VALUES, _MAX_CHARACTERS = 50_000, 4_000_000
_SECTIONS: dict[object, type[BaseModel]] = {"reads": Kinds, "refuses": Kinds, "limits": Limits, "errors": Errors}

type _Place = Sequence[str | int]


def parse_yaml(path: Path, data: bytes) -> Any:
    if len(data) > MAX_FILE_BYTES:
        raise SettingError(f"{path}: such a file has at most {MAX_FILE_BYTES // 1024} KiB")
    try:
        reader = YAML(typ="safe", pure=True)
        if (root := reader.compose(data)) is None:
            return None
        _check_size(path, root, reader)
        return reader.constructor.construct_document(root)
    except SettingError:
        raise
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        # The parser's full message quotes the line, which may hold a password.
        mark, problem = getattr(error, "problem_mark", None), str(getattr(error, "problem", None) or "")
        where = f", line {mark.line + 1}" if mark else ""
        unplaced = "it is not UTF-8 or UTF-16 text" if isinstance(error, YAMLError) else "a value cannot be read"
        reason = problem.partition(" with value")[0] or unplaced
        hint = "; put a value that starts with * in quotes" if "alias" in reason else ""
        hint = "; put a path with [] in quotes" if "but got '['" in reason else hint
        hint = "; put a path with \\ in single quotes, or in none" if "escape" in reason else hint
        raise SettingError(f"{path}{where}: not valid YAML: {reason}{hint}") from None


def _check_size(path: Path, root: Node, reader: YAML) -> None:
    """Reject a document that aliases and merges would expand to a huge or endless size."""
    waiting, values, characters = [root], 1, 0
    while waiting:
        node = waiting.pop()
        where = f"{path}, line {node.start_mark.line + 1}"
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            if str(node.tag).endswith(":int") and reader.constructor.construct_yaml_int(node).bit_length() > 63:
                raise SettingError(f"{where}: the number {printable(node.value, 40)} has more than 63 bits")
        else:
            children = list(chain.from_iterable(node.value)) if isinstance(node, MappingNode) else node.value
            values += len(children)
            waiting += children
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise SettingError(f"{where}: it stands for more than {_MAX_VALUES} values or {_MAX_CHARACTERS} characters")


class ProfileFile:
    """A profile that the user wrote."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self.path, self.data = path, file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise SettingError(f"{path}: {error.strerror}") from None

    def layer(self, rule_names: Collection[str]) -> Json:
        """Validate the file and return the keys that it sets."""
        document = parse_yaml(self.path, self.data) or {}
        if not isinstance(document, dict):
            raise self.error((), "expected lines of the form `key: value`")
        try:
            profile = Profile.model_validate(without_nulls(document))
        except ValidationError as errors:
            raise self._explained(errors) from None
        holders: dict[tuple[str, ...], ModelSettings] = {
            ("models", name): model for name, model in profile.models.items()
        }
        for place, traits in {(): profile, **holders}.items():
            for key in ("select", "ignore"):
                for index, name in enumerate(getattr(traits, key)):
                    if name not in rule_names:
                        hint = suggestion(name, rule_names, "`relaycore rules` lists them")
                        raise self.error((*place, key, index), f"unknown rule {name!r}; {hint}")
        return profile.document

    def error(self, place: _Place, problem: str) -> SettingError:
        key = ".".join(step for step in place if isinstance(step, str))
        message = f"{key}: {problem}" if key else problem
        return SettingError(printable(f"{self.path}, line {self._line(place)}: {message}"))

    def _explained(self, errors: ValidationError) -> SettingError:
        first = errors.errors(include_input=False)[0]
        place = [step for step in first["loc"] if step != "[key]"]
        if first["type"] != "extra_forbidden":
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            return self.error(place, problem.replace("valid tuple", "list").partition(" or instance of")[0])
        in_model = Bounds if "clamp" in place else Model if len(place) > 1 else Profile
        known = _SECTIONS.get(place[-2] if len(place) > 1 else None, in_model).model_fields
        return self.error(place, f"unknown key; {suggestion(str(place[-1]), known, 'see docs/profiles.md')}")

    def _line(self, place: _Place) -> int:
        node, line = YAML(typ="safe", pure=True).compose(self.data), 0
        for step in place:
            if isinstance(node, SequenceNode) and isinstance(step, int):
                key = node = node.value[step]
            elif isinstance(node, MappingNode) and (pairs := [one for one in node.value if one[0].value == str(step)]):
                key, node = pairs[0]
            else:
                break
            line = key.start_mark.line
        return line + 1
