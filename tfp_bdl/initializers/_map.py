"""The start from a briefly trained deterministic network."""

import math
import time
from collections.abc import Callable

import keras
import numpy as np

from tfp_bdl._backend import autodiff, ops
from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs, Nest, Targets, Tensor
from tfp_bdl._model import compiled_loss
from tfp_bdl._model.heads import check_likelihood, scored_heads
from tfp_bdl._model.log_density import VariablePrior
from tfp_bdl.initializers import _assigning, _examples, _flow
from tfp_bdl.layers._kl import carries_kl
from tfp_bdl.layers._mean_field.access import (
    gaussians_of,
    outputs_at_mean,
)
from tfp_bdl.layers._mean_field.base import MeanFieldLayer, intercepting
from tfp_bdl.layers._mean_field.factorised import mean_field_layers
from tfp_bdl.likelihoods._likelihood import Likelihoods

_VARIANCE = math.exp(-5.5)


def map_estimate(
    model: keras.Model,
    x: Inputs,
    y: Targets = None,
    *,
    steps: int | None = None,
    seconds: float | None = None,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    likelihood: Likelihoods = None,
    seed: int | None = None,
) -> None:
    """Trains the means by Adam towards the posterior's mode, and sets the log-variances to -5.5.

    It trains from the current means, and trains the model's other trainable weights too. Give
    exactly one of `steps` and `seconds`.

    Args:
        model: Compiled with a likelihood; its optimizer is not used.
        x: The training inputs, or a dataset of `(x, y)` batches, of which a random sample of at
            most 0.5 GB is used.
        y: Their targets; None with a dataset.
        steps: How many steps to take.
        seconds: Instead, how long to train, not counting the tracing. I-BLM's paper gives it as
            long as I-BLM takes. The result then depends on the machine.
        batch_size: Examples per step.
        learning_rate: Adam's.
        likelihood: One, or a list or dict with one per head. By default it is read from the
            compiled loss.
        seed: Sets the batches.

    Raises:
        ValueError: If the compiled loss is not a likelihood, and none is given.
        FloatingPointError: If training diverges. The weights are then as they were.
    """
    if (steps is None) == (seconds is None):
        raise ValueError(f"Give one of `steps` and `seconds`. Received: {steps=}, {seconds=}")
    most_steps = math.inf if steps is None else checks.integer("steps", steps)
    duration = math.inf if seconds is None else checks.positive("seconds", seconds)
    batch_size = checks.integer("batch_size", batch_size)
    optimizer = keras.optimizers.Adam(checks.positive("learning_rate", learning_rate))
    if check_likelihood(likelihood) is None:
        compiled_loss.require_likelihood(model)
    layers, rng = _assigning.trainable_layers(model), np.random.default_rng(checks.seed(seed))
    if not layers:
        return
    examples = _examples.read(x, y, limit=None, num_data=layers[0].num_data, rng=rng, model=model)
    layers = _flow.Flow(model, examples).in_order(layers)
    step = _stepper(model, layers, likelihood or compiled_loss.read(model), optimizer)
    with _assigning.all_or_nothing(model):
        taken, deadline = 0, math.inf
        while taken < most_steps and time.monotonic() < deadline:
            rows = (taken * batch_size + np.arange(batch_size)) % len(examples)
            step(*examples.take(rows))
            taken, deadline = taken + 1, min(deadline, time.monotonic() + duration)
        for layer in layers:
            for name, gaussian in gaussians_of(layer).items():
                _assigning.assign(layer, name, gaussian.mean.numpy(), _VARIANCE)


def _stepper(
    model: keras.Model,
    layers: list[MeanFieldLayer],
    likelihood: Likelihoods,
    optimizer: keras.Optimizer,
) -> Callable[[Nest, Nest], None]:
    gaussians = [(one, g) for one in mean_field_layers(model) for g in gaussians_of(one).values()]
    fixed = {id(g.raw_scale) for _, g in gaussians}
    fixed |= {id(g.mean) for one, g in gaussians if not isinstance(one, MeanFieldLayer)}
    variables = [variable for variable in model.trainable_weights if id(variable) not in fixed]
    optimizer.build(variables)
    variable_priors = [
        (gaussian.mean, VariablePrior(gaussian.prior, None, layer.num_data))
        for layer in layers
        for gaussian in gaussians_of(layer).values()
    ] + [
        (variable, VariablePrior(None, variable.regularizer, num_data=1))
        for variable in variables
        if variable.regularizer and not carries_kl(variable)
    ]

    def loss(x: Nest, y: Nest) -> Tensor:
        with intercepting(outputs_at_mean):
            outputs = model(x, training=True)
        # Called as losses, so that this minimises what `fit` will.
        heads = scored_heads(model, likelihood, outputs, y)
        terms = [scorer(*arguments) for scorer, *arguments in heads]
        terms += [-prior.log_prob(ops.convert(v)) / prior.num_data for v, prior in variable_priors]
        return sum(ops.cast(term, terms[0].dtype) for term in terms)

    return autodiff.minimizer(loss, model, variables, optimizer)
