"""The names and edges of a graph being built. It reuses equivalent nodes, and allows no cycle.

Explorers only propose. This one object decides, so nothing that they do in parallel can clash.
"""

import re

from synth.graph.concepts import Edge, Name
from synth.web.urls import page_of


def name_key(name: str) -> str:
    """A key that is equal for variants such as "Context managers" and "a context-manager"."""
    words = re.findall(r"[\w+#]+", re.sub(r"^(an?|the)\s+", "", name.casefold()))
    return " ".join(re.sub(r"(?<=\w\w[^su])s$", "", word) for word in words) or name


class Taxonomy:
    def __init__(self) -> None:
        self.edges: list[Edge] = []
        self._parents: list[list[int]] = []
        self._names: list[Name] = []
        self._by_key: dict[str, list[int]] = {}
        self._by_content: dict[tuple[str, str], int] = {}

    def __len__(self) -> int:
        return len(self._names)

    def add(self, name: Name, content: str = "") -> int:
        """Add a node and return its number, or that of one with the same name and `content`."""
        number = len(self)
        if content and (old := self._by_content.setdefault((name.text, content), number)) < number:
            return old
        self._parents.append([])
        self._names.append(name)
        self._by_key.setdefault(name_key(name.text), []).append(number)
        return number

    def equivalent(self, name: Name) -> int | None:
        """The node with this name and URL, or else the only namesake on its page or anywhere."""
        alike = self._by_key.get(name_key(name.text), [])
        same = [each for each in alike if self._names[each] == name]
        near = [each for each in alike if page_of(self._names[each].url) == page_of(name.url)]
        return next((each[0] for each in (same[:1], near, alike) if len(each) == 1), None)

    def connect(self, edge: Edge) -> bool:
        """Add an edge unless it exists. Returns False, adding nothing, if it closes a cycle."""
        seen, stack = {edge.parent}, [edge.parent]
        while stack:
            new = set(self._parents[stack.pop()]) - seen
            seen |= new
            stack += new
        if edge.child in seen:
            return False
        if edge.parent not in self._parents[edge.child]:
            self._parents[edge.child].append(edge.parent)
            self.edges.append(edge)
        return True
