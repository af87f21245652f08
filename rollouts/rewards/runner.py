"""The program inside the sandbox that runs code and then its tests. It prints proof if they end.

The code shares its process, so this stops accidents and simple tricks, such as exiting early or
returning what equals everything. It does not stop code that searches the interpreter's memory.
"""

import ast
import json
import os
import sys
import types
import unittest
from typing import Any


def main(job: str) -> None:
    stub, code, tests, proof = json.loads(job)
    checked = ast.fix_missing_locations(_Guard().visit(ast.parse(tests)))
    program = compile(checked, "<tests>", "exec")
    out, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    sys.path.insert(0, "")
    module = sys.modules["solution" if code else "hidden_tests"] = types.ModuleType("solution")
    names = vars(module)
    for part in _parts(stub, code):
        exec(part, names)
    before = dict(names)
    names["_honest"] = _honest
    exec(program, names)
    for name, value in list(names.items()):
        if value is not before.get(name):
            _run_if_test(name, value)
    os.write(out, proof.encode())
    os._exit(0)


def _parts(stub: str, code: str) -> list[types.CodeType]:
    """Whole code follows the stub, for the sake of its imports. Other code completes it."""
    try:
        whole = [compile(code, "<code>", "exec")]
    except SyntaxError:
        return [compile(stub + code, "<code>", "exec")]
    try:
        return [compile(stub, "<stub>", "exec"), *whole]
    except SyntaxError:
        return whole


def _run_if_test(name: str, value: Any) -> None:
    if isinstance(value, type) and issubclass(value, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
        assert result.wasSuccessful()
    elif name.startswith("test_") and getattr(value, "__module__", None) == "solution":
        value()


class _Guard(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands: list[ast.expr] = [
            ast.Call(ast.Name("_honest", ast.Load()), [each], [])
            for each in (node.left, *node.comparators)
        ]
        node.left, *node.comparators = operands
        return node


def _honest(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        for each in value.values() if type(value) is dict else value:
            _honest(each)
    elif type(value).__module__ not in ("builtins", "numpy", "unittest.mock"):
        try:
            equals_anything = (value == object()) is True
        except Exception:
            equals_anything = False
        assert not equals_anything
    return value
