"""What shared code asks of a backend, both backends have. Neither needs to be installed."""

import ast

import pytest

from tests import problems

PACKAGE = problems.ROOT / "tfp_bdl"
# The name under which a room exports each pair of twins, and the pair's files.
TWINS = {
    **{n: f"_backend/{{}}/{n}.py" for n in ("autodiff", "compiling", "randomness", "replicas")},
    **{n: f"_backend/{{}}/{n}.py" for n in ("chain_axis", "devices")},
    "batched": "_data/{}.py",
    "fitting": "_keras/{}.py",
    "graphs": "_graph/{}.py",
    "primitives": "sde/_{}.py",
}
FOR_ONE_BACKEND = ("_backend/on_", "_data/on_", "_graph/on_", "_keras/on_", "sde/_on_")
FOR_ONE_BACKEND += ("mcmc/", "likelihoods/_tfp")
SHARED = {
    name: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not (name := path.relative_to(PACKAGE).as_posix()).startswith(FOR_ONE_BACKEND)
}


def public_names(backend, module):
    """With each function's parameters."""
    found = {}
    for node in ast.parse((PACKAGE / TWINS[module].format(backend)).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
        elif isinstance(node, ast.ClassDef):
            found[node.name] = None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(getattr(node, "target", None) or node.targets[0])] = None
    return found


@pytest.mark.parametrize("module", TWINS)
def test_each_name_that_shared_code_uses_has_a_twin_with_the_same_parameters(module):
    used = {
        node.attr
        for name, tree in SHARED.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and name != "distribute.py"
        if ast.unparse(node.value) == module
    }
    first, second = public_names("on_tensorflow", module), public_names("on_jax", module)
    used &= first.keys()
    assert used
    assert {name: second.get(name, "missing") for name in used} == {n: first[n] for n in used}


def test_shared_code_imports_neither_backend():
    imported = {
        (name, module.partition(".")[0])
        for name, tree in SHARED.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in [getattr(node, "module", None) or node.names[0].name]
    }
    assert not [pair for pair in imported if pair[1].startswith(("tensorflow", "jax"))]
    assert ("schedules.py", "keras") in imported
