"""Loads YAML within limits, so that no small file is slow to parse or expands hugely through aliases and merge keys."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from rlhf_api.outcomes import InvalidSpec

# For a whole file as it is written, field names included. The parser's time grows with the product of the two.
MAX_WRITTEN_VALUES = 25_000
MAX_WRITTEN_DEPTH = 40
# For a whole file with every alias written out.
MAX_EXPANDED_VALUES = 200_000
MAX_EXPANDED_CHARACTERS = 4 * 2**20
# Python refuses to print an integer of more than 4,300 digits, so no error message could quote one.
MAX_INTEGER_DIGITS = 1000

Size = tuple[int, int]  # values, characters


class _BoundedComposer(Composer):
    """Stops parsing as soon as the file is known to be too large or too deep."""

    _values = _open_values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += 1
        if self._values > MAX_WRITTEN_VALUES:
            raise InvalidSpec(f"holds more than {MAX_WRITTEN_VALUES:,} field names and values")
        if self._open_values >= MAX_WRITTEN_DEPTH:
            raise _refusal(parent, f"nested more than {MAX_WRITTEN_DEPTH} deep")
        self._open_values += 1
        node = super().compose_node(parent, index)
        self._open_values -= 1
        return node


def load_documents(content: bytes) -> list[Any]:
    """Returns the documents of a YAML file. Each is measured as a graph of nodes before any value is built from it."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer
    # kubectl keeps `revision: 2026-01-31` as text.
    yaml.constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
    documents, total = [], (0, 0)
    for root in yaml.compose_all(content):
        total = _sum_within_limits([total, _expanded_size(root, {})], root)
        documents.append(yaml.constructor.construct_document(root))
    return documents


def _expanded_size(node: Node, sizes: dict[int, Size | None]) -> Size:
    """`sizes` holds each node seen so far by id, so an alias costs one look-up. None marks a node being measured."""
    if isinstance(node, ScalarNode):
        if len(node.value) > MAX_INTEGER_DIGITS and node.tag == "tag:yaml.org,2002:int":
            raise _refusal(node, f"a number may have at most {MAX_INTEGER_DIGITS:,} digits; put text in quotes")
        return 1, len(node.value)
    if id(node) not in sizes:
        sizes[id(node)] = None
        children = [_expanded_size(child, sizes) for child in _children(node)]
        sizes[id(node)] = _sum_within_limits([(1, 0), *children], node)
    if (size := sizes[id(node)]) is None:
        raise _refusal(node, "this value contains an alias to itself")
    return size


def _children(node: Node) -> list[Node]:
    if not isinstance(node, MappingNode):
        return list(node.value)
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise _refusal(key, "a field's name must be text, not a list, a mapping or an unfilled {{ template }}")
    return [part for pair in node.value for part in pair]


def _sum_within_limits(sizes: list[Size], node: Node) -> Size:
    values, characters = map(sum, zip(*sizes, strict=True))
    if values > MAX_EXPANDED_VALUES:
        raise _refusal(node, f"aliases expand the file to more than {MAX_EXPANDED_VALUES:,} values; use fewer aliases")
    if characters > MAX_EXPANDED_CHARACTERS:
        limit = f"{MAX_EXPANDED_CHARACTERS:,} characters"
        raise _refusal(node, f"aliases expand the file to more than {limit}; use fewer aliases")
    return values, characters


def _refusal(node: Node, problem: str) -> InvalidSpec:
    return InvalidSpec(f"line {node.start_mark.line + 1}: {problem}")
