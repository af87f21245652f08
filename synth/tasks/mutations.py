"""Single-line mutations of a module's functions, which serve as the bugs of repair tasks."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

_OPERATORS = {
    **{"==": "!=", "!=": "==", "<": ">=", "<=": "<", ">": "<=", ">=": ">", "+": "-", "-": "+"},
    **{"*": "+", "//": "*", "/": "*", "+=": "-=", "-=": "+=", "and": "or", "or": "and"},
    **{"is": "is not", "is not": "is", "in": "not in", "not in": "in", "<<": ">>", ">>": "<<"},
}
_NAMES = {"min": "max", "max": "min", "any": "all", "all": "any"}

_Edit = tuple[int, int, int, str]
"""A line number, start and end offsets in that line's UTF-8 bytes, and the replacement text."""


def mutations(source: str) -> dict[int, list[str]]:
    """The mutated versions of each line, by line number."""
    lines = [line.encode() for line in source.split("\n")]
    functions = (e for e in ast.walk(ast.parse(source)) if isinstance(e, ast.FunctionDef))
    nodes = (node for function in functions for each in function.body for node in _walk(each))
    found: dict[int, list[str]] = {}
    for number, start, end, text in sorted(
        {edit for node in nodes for edit in _edits(node, lines)}
    ):
        line = lines[number - 1]
        found.setdefault(number, []).append(f"{line[:start].decode()}{text}{line[end:].decode()}")
    return found


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Walk the syntax tree, skipping f-strings, within which positions are unreliable."""
    if not isinstance(node, ast.JoinedStr):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _edits(node: ast.AST, lines: list[bytes]) -> Iterator[_Edit]:
    operands: list[ast.expr] = []
    match node:
        case ast.Compare(left, _, others):
            operands = [left, *others]
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            operands = [left, right]
        case ast.BoolOp(_, values):
            operands = values
        case ast.UnaryOp(ast.Not()):
            if lines[node.lineno - 1].startswith(b"not ", node.col_offset):
                yield node.lineno, node.col_offset, node.col_offset + 4, ""
        case ast.Constant(int(value)):
            changed = not value if isinstance(value, bool) else value + 1
            yield node.lineno, node.col_offset, node.end_col_offset or 0, str(changed)
        case ast.Call(ast.Name(name) as called) if name in _NAMES:
            yield called.lineno, called.col_offset, called.end_col_offset or 0, _NAMES[name]
    for left, right in pairwise(operands):
        start = left.end_col_offset or 0
        between = lines[right.lineno - 1][start : right.col_offset].decode(errors="replace")
        operator = re.fullmatch(r"[\s)]*(.+?)[\s(]*", between)
        if left.end_lineno == right.lineno and operator and operator[1] in _OPERATORS:
            first, last = operator.span(1)
            yield right.lineno, start + first, start + last, _OPERATORS[operator[1]]
