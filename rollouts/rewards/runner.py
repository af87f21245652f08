"""The program inside the sandbox that runs code and then its tests. It prints proof of a pass.

The code runs in this process, so this stops only accidents and simple tricks, such as an early
exit or a value that equals everything. It does not stop code that searches the process's memory.
"""

import ast
import asyncio
import json
import linecache
import os
import re
import sys
import textwrap
import traceback
import types
import unittest
from contextlib import suppress
from typing import Any


def main(job: str) -> None:
    try:
        _run(job)
    except Exception as error:
        frames = [e for e in traceback.extract_tb(error.__traceback__) if e.filename != "<stdin>"]
        lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
        os.write(2, "".join(lines).encode(errors="replace"))
        os._exit(1)


def _run(job: str) -> None:
    stub, code, tests, proof = json.loads(job)
    program = compile(
        ast.fix_missing_locations(_Guard().visit(ast.parse(tests))), "<tests>", "exec"
    )
    out = os.dup(1)
    linecache.cache["<tests>"] = (len(tests), None, tests.splitlines(True), "<tests>")
    sys.path.insert(0, "")
    module = sys.modules["solution" if code else "hidden_tests"] = types.ModuleType("solution")
    names, checks = vars(module), [0]
    for part in _parts(stub, code):
        exec(part, names)

    def checked(value: Any) -> Any:
        checks[0] += 1
        return _reject_always_equal(value)

    before = dict(names)
    names |= {"_checked": checked, "__name__": "__main__"}
    vars(unittest)["main"] = lambda *_, **__: None  # main() would exit; cases run below
    exec(program, names)
    for name, value in list(names.items()):
        if value is not before.get(name) and getattr(value, "__module__", None) == "__main__":
            _run_if_test(name, value)
    if checks[0]:
        os.write(out, proof.encode())
    os._exit(0)


def _parts(stub: str, code: str) -> list[types.CodeType]:
    """Compiles the stub (for its imports) and the code, or joins them if the code is a fragment."""
    try:
        parts = [compile(textwrap.dedent(code), "<code>", "exec")]
    except SyntaxError:
        return [compile(stub + code, "<code>", "exec")]
    with suppress(SyntaxError):
        parts.insert(0, compile(stub, "<stub>", "exec"))
    return parts


def _run_if_test(name: str, value: Any) -> None:
    if isinstance(value, type) and issubclass(value, unittest.TestCase):
        result = unittest.TextTestRunner().run(
            unittest.defaultTestLoader.loadTestsFromTestCase(value)
        )
        assert result.wasSuccessful()
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            getattr(case := value(), "setup_method", lambda: None)()
            _run_if_test(method, getattr(case, method))
    elif name.startswith("test") and callable(value) and asyncio.iscoroutine(result := value()):
        asyncio.run(result)


class _Guard(ast.NodeTransformer):
    """Passes whatever a test compares or asserts through `_checked`."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if "__name__" not in ast.unparse(node):
            self.generic_visit(node)
            node.left, *node.comparators = map(_wrapped, (node.left, *node.comparators))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _wrapped(node.test)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_check = re.search(r"\b(assert\w*|raises)$", ast.unparse(node.func))
        self.generic_visit(node)
        node.args = list(map(_wrapped, node.args)) if is_check else node.args
        return node


def _wrapped(node: ast.expr) -> ast.expr:
    """Wraps an expression in `_checked`, unless it is starred or uses mock's `ANY`."""
    if isinstance(node, ast.Starred) or re.search(r"\bANY\b", ast.unparse(node)):
        return node
    return ast.Call(ast.Name("_checked", ast.Load()), [node], [])


def _reject_always_equal(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        for each in value.values() if type(value) is dict else value:
            _reject_always_equal(each)
    elif type(value).__module__ != "builtins":
        try:
            equals_anything = (value == object()) is True
        except Exception:
            equals_anything = False
        assert not equals_anything
    return value
