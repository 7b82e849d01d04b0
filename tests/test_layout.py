"""The rules between rooms that neither import-linter nor ruff can state."""

import ast
import collections

import pytest

import tfp_bdl
from tests import problems

PACKAGE = problems.ROOT / "tfp_bdl"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes(kind):
    return [(p, n) for p, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kind)]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_private_module_lies_loose_at_the_top():
    loose = {path.stem for path in PACKAGE.glob("*.py")} - {"__init__"}
    assert loose <= set(tfp_bdl.__all__)


def test_a_private_member_is_used_only_in_the_room_that_defines_it():
    """ruff's SLF001 marks each such use; this checks that no `noqa` hides one across rooms."""
    defined = collections.defaultdict(set)
    for path, node in nodes(ast.FunctionDef | ast.Name | ast.Attribute):
        if isinstance(node, ast.FunctionDef):
            defined[path.parts[0]].add(node.name)
        elif isinstance(node.ctx, ast.Store):
            defined[path.parts[0]].add(getattr(node, "attr", None) or node.id)
    uses = [
        (path, node.attr)
        for path, node in nodes(ast.Attribute)
        if ast.unparse(node.value) not in ("self", "cls", "super()")
    ] + [
        (path, node.args[1].value)
        for path, node in nodes(ast.Call)
        if ast.unparse(node.func) in ("getattr", "hasattr") and hasattr(node.args[1], "kind")
    ]
    of_named_tuples = {"_asdict", "_field_defaults", "_fields", "_replace"}
    assert not [
        f"{path}: {name}"
        for path, name in uses
        if is_private(name) and path.parts[0] not in ("_backend", "_graph", "_keras")
        if name not in defined[path.parts[0]] | of_named_tuples
    ]


@pytest.mark.parametrize(
    ("text", "homes"),
    [
        ("f_locals", {"_keras/probes.py"}),
        ("currentframe", {"_keras/probes.py", "_base/reporting.py"}),
        ("keras.src", {"_keras/keras_internals.py"}),
        ("warnings.warn", {"_base/reporting.py"}),
    ],
)
def test_each_hazard_has_one_home(text, homes):
    assert {path.as_posix() for path, tree in TREES.items() if text in ast.unparse(tree)} == homes


def test_the_callbacks_name_no_optimizer():
    named = {node.id for path, node in nodes(ast.Name) if path.parts[0] == "callbacks"}
    named |= {node.attr for path, node in nodes(ast.Attribute) if path.parts[0] == "callbacks"}
    assert not named & set(tfp_bdl.optimizers.__all__)
