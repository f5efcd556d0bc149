"""Parses the YAML of a grid or of an option, within size limits."""

import io
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.constructor import ConstructorError, DuplicateKeyError

from orchestrator.errors import UsageError
from trainables.component import Component
from trainables.settings import is_sequence

MAX_DEPTH = 12
MAX_VALUES = 200_000
"""Counted after YAML aliases are expanded."""
_CHARS_PER_VALUE = 100


def parse_assignment(option: str, assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise UsageError(f"{option} {assignment}: expected KEY=VALUE, as in {option} epochs=100")
    return key.strip(), parse_yaml(text, f"{option} {assignment}", key.strip() == "name")


def format_yaml(value: Any, indent: int | None = 1) -> str:
    """Return `value` as JSON, which is YAML. It may contain any containers, and plug-in classes."""

    def convert(item: Any) -> Any:
        if isinstance(item, type) and issubclass(item, Component):
            return item.class_name()
        if isinstance(item, Mapping):
            return dict(item)
        if is_sequence(item):
            return list(itertools.islice(item, MAX_VALUES + 1))
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"{item!r:.60} is not a number, string, list, mapping or plug-in class")

    try:
        return json.dumps(value, default=convert, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError) as error:
        raise UsageError(f"invalid grid: {error}") from None


def compose_document(text: str) -> Node | None:
    """Return the node graph of the only non-empty document, so a trailing `---` is ignored."""
    # YAML allows a tab outside indentation, but ruamel does not.
    text = re.sub(r"(?m)(^[ \t]+(?=[^\s#]))|\t", lambda match: match[1] or " ", text)
    nodes = YAML(typ="safe", pure=True).compose_all(io.StringIO(text))
    documents = [node for node in nodes if node.value != ""]
    if len(documents) > 1:
        raise ConstructorError(None, None, "a second document starts here", documents[1].start_mark)
    return documents[0] if documents else None


def parse_yaml(text: str, location: str, is_name: bool = False) -> Any:
    """Return the value of `text`. A grid's name keeps its spelling: `1.10` is not 1.1."""
    try:
        if (document := compose_document(text)) is None:
            return None
        _validate_nodes(document, location)
        entries = document.value if isinstance(document, MappingNode) else ()
        for node in [document] if is_name else [v for key, v in entries if key.value == "name"]:
            if isinstance(node, ScalarNode):
                node.tag = "tag:yaml.org,2002:str"
        return _copy_aliases(YAML(typ="safe", pure=True).constructor.construct_document(document))
    except RecursionError:
        raise UsageError(f"{location}: nested deeper than the limit of {MAX_DEPTH}") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if isinstance(error, DuplicateKeyError):
            duplicate = str(cause).partition(" with value")[0]
            cause = f"{duplicate}; write it once, with a list of values"
        line = f":{mark.line + 1}" if mark and not location.startswith("--") else ""
        raise UsageError(f"{location}{line}: {cause or error}") from None
    except (LookupError, AssertionError, OverflowError) as error:  # Unvalidated by ruamel.
        raise UsageError(f"{location}: invalid YAML tag, escape or directive: {error!r}") from None


def _validate_nodes(document: Node, location: str) -> None:
    """Enforce `MAX_DEPTH` and `MAX_VALUES` on the node graph, before any value is constructed.

    Construction expands aliases when it merges mappings or quotes one in an error.
    """
    count, stack = 0, [(document, 0)]
    while stack:
        node, depth = stack.pop()
        length = len(node.value) if isinstance(node, ScalarNode) else 0
        count += 1 + length // _CHARS_PER_VALUE
        if depth > MAX_DEPTH:
            raise RecursionError
        if count > MAX_VALUES:
            raise UsageError(f"{location}: aliases expand past the limit of {MAX_VALUES:,} values")
        if isinstance(node, MappingNode | SequenceNode):
            is_mapping = isinstance(node, MappingNode)
            children = [*itertools.chain(*node.value)] if is_mapping else node.value
            _reject_split_numbers(children, is_mapping)
            stack += [(child, depth + 1) for child in children]


def _reject_split_numbers(nodes: list[Node], is_mapping: bool) -> None:
    """Raise if a comma lies inside a number, as in `[10,000]` or `[2,500, 7,500]`.

    `[64,128]` is a list. So is `[16, 32,64]`, because its values are in order.
    """
    is_number = [isinstance(node, ScalarNode) and node.value.isdecimal() for node in nodes]
    pairs = list(itertools.compress(itertools.pairwise(nodes), map(min, is_number, is_number[1:])))
    joined = [(a, b) for a, b in pairs if b.start_mark.index == a.end_mark.index + 1]
    directions = {int(a.value) < int(b.value) for a, b in pairs} if joined else set()
    is_irregular = len(joined) < len(pairs) and len(directions) > 1
    for first, second in joined:
        if is_mapping or is_irregular or re.match(r"0\d", second.value):
            cause = (
                f"the comma splits {first.value},{second.value} into two values; write a number as "
                "10000, 10_000 or 0.5, and put a space after a comma between values"
            )
            raise ConstructorError(None, None, cause, second.start_mark)


def _copy_aliases(value: Any) -> Any:
    """Return a deep copy in which aliases share no objects, so that `--set` changes one path."""
    if isinstance(value, dict):
        return {str(key): _copy_aliases(item) for key, item in value.items()}
    return list(map(_copy_aliases, value)) if isinstance(value, list) else value
