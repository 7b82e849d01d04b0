"""`help()` on anything public is enough to call it. The examples run as doctests."""

import dataclasses
import enum
import functools
import inspect
import pkgutil
import re

import pytest

import tfp_bdl
from tests import signatures

METHODS = """
    optimizers.SGLD optimizers.SGHMC optimizers.PSGLD optimizers.AutoSGHMC optimizers.SGFS
    optimizers.VSGD optimizers.ConstantVSGD schedules.Cyclical layers.MeanFieldDense layers.SDEBNN
    initializers.iblm mcmc.AusterityMetropolisHastings mcmc.StochasticGradientLangevinDynamics
    mcmc.StochasticGradientHamiltonianMonteCarlo mcmc.StochasticGradientFisherScoring sde.solve
    diagnostics.scale_temperature mcmc.AutomaticHamiltonianMonteCarlo laplace conformalize
    callbacks.SWAG layers.MeanField calibrate_abstention
"""
OTHER_MAIN_OBJECTS = """
    Posterior Posterior.from_model Prediction batches to_mean_field callbacks.SampleCollector
    callbacks.BackupAndRestore diagnostics.summary mcmc.ModelTarget sample Posterior.as_model
    priors.around
"""


def public_objects():
    names = {re.match(r"[\w.]+", line)[0] for line in signatures.describe(tfp_bdl)}
    found = {name: pkgutil.resolve_name(name) for name in sorted(names)}
    return {name: value for name, value in found.items() if not isinstance(value, enum.Enum)}


def section(text, title):
    """The names that a section of a docstring describes."""
    body = re.search(rf"^{title}:\n((?:(?:    .*)?\n)*)", f"{text}\n", re.MULTILINE)
    return set(re.findall(r"^    \*{0,2}(\w+):", body[1], re.MULTILINE)) if body else set()


def faults(value):
    own = vars(value).get("__doc__") if inspect.isclass(value) else inspect.getdoc(value)
    if not (text := inspect.cleandoc(own or "")):
        yield "no docstring"
    if isinstance(value, property | functools.cached_property):
        return
    if inspect.isclass(value) and issubclass(value, Warning | enum.Enum):
        return
    signature = inspect.signature(value)
    names = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    is_record = dataclasses.is_dataclass(value) or tuple in getattr(value, "__mro__", ())
    title = "Attributes" if is_record else "Args"
    if wrong := names ^ section(text, title):
        yield f"{title} and the signature differ in {sorted(wrong)}"
    gives_a_result = not inspect.isclass(value) and signature.return_annotation is not None
    if gives_a_result and not re.search(r"^(Returns|Yields):", text, re.MULTILINE):
        yield "no Returns"


def test_every_argument_and_result_is_described():
    objects = public_objects()
    assert len(objects) > 200
    found = [f"{name}: {fault}" for name, value in objects.items() for fault in faults(value)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", (METHODS + OTHER_MAIN_OBJECTS).split())
def test_the_main_objects_have_an_example(name):
    assert ">>> " in pkgutil.resolve_name(f"tfp_bdl.{name}").__doc__


@pytest.mark.parametrize("name", METHODS.split())
def test_a_method_links_its_paper_by_title(name):
    assert re.search(r"\[[^\]]{15,}\]\(https://", pkgutil.resolve_name(f"tfp_bdl.{name}").__doc__)
