"""Every call that a release allowed is still accepted, and means the same.

A release's `public_api.txt` is its record from `make api`. Its `options.txt`, if it has one, adds
the keywords that it took through `**options`.
"""

import ast
import collections
import inspect
import itertools
import re

import pytest

import tfp_bdl
from tests import signatures
from tests.releases import cases

RELEASES = sorted(path.parent for path in cases.HERE.glob("*/public_api.txt"))
LINE = re.compile(r"([\w.]+)(?: (passes on|has|=) )?(.*)")
Parameter = inspect.Parameter
IN_CHANGELOG = {"tfp_bdl.optimizers.VSGD: the default of max_variance_ratio"}


def parse(text):
    """The parameters, with each default as its text."""
    arguments = ast.parse(f"def f{text}: ...").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    groups = (
        (Parameter.POSITIONAL_OR_KEYWORD, arguments.args, defaults),
        (Parameter.VAR_POSITIONAL, filter(None, [arguments.vararg]), [None]),
        (Parameter.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
        (Parameter.VAR_KEYWORD, filter(None, [arguments.kwarg]), [None]),
    )
    return [
        Parameter(name.arg, kind, default=ast.unparse(value) if value else Parameter.empty)
        for kind, names, values in groups
        for name, value in zip(names, values, strict=False)
    ]


def reachable(chain):
    """The first signature's parameters, and the optional keywords that it hands to the others."""
    found = {parameter.name: parameter for parameter in chain[0]}
    for outer, inner in itertools.pairwise(chain):
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in outer):
            break
        for parameter in inner:
            if parameter.default is not Parameter.empty:
                found.setdefault(parameter.name, parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return found


def breaks(old_chain, new_chain):
    """The ways in which a call of the old signatures could fail, or mean something else, now."""
    old, new = reachable(old_chain), reachable(new_chain)

    def of_kind(parameters, kind):
        return [name for name, parameter in parameters.items() if parameter.kind is kind]

    by_position = of_kind(old, Parameter.POSITIONAL_OR_KEYWORD)
    if of_kind(new, Parameter.POSITIONAL_OR_KEYWORD)[: len(by_position)] != by_position:
        yield "the order of the positional arguments"
    if of_kind(old, Parameter.VAR_POSITIONAL) and not of_kind(new, Parameter.VAR_POSITIONAL):
        yield "*arguments"
    ends_open = [any(p.kind is p.VAR_KEYWORD for p in c[-1]) for c in (old_chain, new_chain)]
    if ends_open == [True, False]:
        yield "**keywords"  # They went on to Keras.
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    for name, parameter in old.items():
        if parameter.kind in named and name not in new:
            yield f"{name} is gone"
        elif parameter.default is not Parameter.empty and new[name].default != parameter.default:
            yield f"the default of {name}"
    for name, parameter in new.items():
        if parameter.kind in named and name not in old and parameter.default is Parameter.empty:
            yield f"{name} is newly required"


def read(lines):
    """Each name's chain of signatures, and the lines that are no signature."""
    chains, facts = collections.defaultdict(list), []
    for line in lines:
        name, verb, rest = LINE.fullmatch(line).groups()
        if verb in (None, "passes on") and rest:
            chains[name].append(parse(rest))
        else:
            facts.append(line)
    return chains, facts


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_released_call_is_still_accepted(release):
    records = sorted(release.glob("*.txt"), reverse=True)  # The options come second.
    old, old_facts = read(line for path in records for line in path.read_text().splitlines())
    new, new_facts = read(signatures.describe(tfp_bdl))
    assert len(old) > 100
    assert set(old_facts) <= set(new_facts)
    assert set(old) <= set(new)
    found = {f"{name}: {fault}" for name in old for fault in breaks(old[name], new[name])}
    assert found <= IN_CHANGELOG


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        (["(a, b=1, e=5, *, c=2, d=3, f=6)"], None),
        (["(a=0, b=1, **options)", "(*, c=2, d=3)"], None),
        (["(a, *, b=1, c=2, d=3)"], "the order of the positional arguments"),
        (["(a, b=1, *, c=2)", "(*, d=3)"], "d is gone"),
        (["(a, b=1, *, c=2, d=4)"], "the default of d"),
        (["(a, b=1, *, c=2, d=3, e)"], "e is newly required"),
    ],
)
def test_a_break_is_told_from_an_addition(new, fault):
    old = [parse("(a, b=1, *, c=2, **options)"), parse("(*, d=3)")]
    assert list(breaks(old, list(map(parse, new)))) == ([fault] if fault else [])
