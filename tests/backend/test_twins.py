"""What shared code asks of a backend, both backends have. Neither needs to be installed."""

import ast

import pytest

from tests import problems

PACKAGE = problems.ROOT / "tfp_bdl"
ON_JAX = {path.stem for path in (PACKAGE / "_backend/on_jax").glob("*.py")}
TWINS = sorted(ON_JAX - {"__init__", "ops", "donation", "tracers"})  # Only JAX's use the last two.
ON_TENSORFLOW = ("_backend/on_", "mcmc/", "sde/", "layers/_sde/", "optimizers/_sgfs/")
ON_TENSORFLOW += ("updates/fisher", "likelihoods/_foreign")
SHARED = {
    name: ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if not (name := path.relative_to(PACKAGE).as_posix()).startswith(ON_TENSORFLOW)
}


def public_names(backend, module):
    """With each function's parameters."""
    found = {}
    for node in ast.parse((PACKAGE / "_backend" / backend / f"{module}.py").read_text()).body:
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
        if ast.unparse(node.value) in (module, f"_backend.{module}")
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
