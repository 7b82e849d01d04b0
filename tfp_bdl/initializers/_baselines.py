"""The baseline initialisations with which I-BLM is compared in its paper."""

import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import autodiff, ops
from tfp_bdl._base import Inputs, Nest, Targets, Tensor, checks
from tfp_bdl._model import (
    VariablePrior,
    check_likelihood,
    read_compiled_loss,
    require_compiled_likelihood,
    scored_heads,
)
from tfp_bdl.initializers import _flow, _layers
from tfp_bdl.layers import (
    MeanFieldLinear,
    carries_kl,
    gaussians_of,
    intercepting,
    mean_field_layers,
    outputs_at_mean,
)
from tfp_bdl.likelihoods import Likelihoods

_MAP_VARIANCE = math.exp(-5.5)


def uninformative(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 1.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """
    _start(model, lambda _: (0.0, 1.0))


def heuristic(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 1 / fan_in.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """
    _start(model, lambda layer: (0.0, 1 / _layers.fan_in(layer)))


def xavier(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 2 / (fan_in + fan_out), with Keras's fans.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """

    def start(layer: MeanFieldLinear) -> tuple[float, float]:
        *taps, inputs, outputs = layer.kernel.shape
        return 0.0, 2 / (math.prod(taps) * (inputs + outputs))

    _start(model, start)


def orthogonal(model: keras.Model, *, seed: int | None = None) -> None:
    """Starts each kernel's means at a random orthogonal matrix, with variances 2 / fan_in.

    Saxe, McClelland & Ganguli 2014, [Exact Solutions to the Nonlinear Dynamics of Learning in Deep
    Linear Neural Networks](https://arxiv.org/abs/1312.6120).

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
        seed: The seed of the matrices.
    """
    rng = np.random.default_rng(checks.seed(seed))

    def start(layer: MeanFieldLinear) -> tuple[np.ndarray, float]:
        draw = keras.initializers.Orthogonal(seed=int(rng.integers(2**31 - 1)))
        means = np.asarray(draw(layer.kernel.shape, layer.kernel.dtype))
        return means, 2 / _layers.fan_in(layer)

    _start(model, start)


def lsuv(model: keras.Model, x: Inputs, *, batch_size: int = 512, seed: int | None = None) -> None:
    """As `orthogonal`, with each layer's means scaled to give outputs of variance 1 on a batch.

    This is layer-sequential unit variance. The outputs are taken at the means and before the
    activation, where they are linear in the kernel, so one rescaling is exact.

    Mishkin & Matas 2016, [All You Need Is a Good Init](https://arxiv.org/abs/1511.06422).

    Args:
        model: A Keras model. Its trainable mean-field layers are set in place.
        x: Training inputs, or a dataset of batches.
        batch_size: How many examples to draw from `x`, to measure the variances on.
        seed: The seed of the matrices and of the choice of examples.
    """
    seed, layers = checks.seed(seed), _layers.trainable_layers(model)
    size, rng = checks.integer("batch_size", batch_size), np.random.default_rng(seed)
    examples = _flow.read(x, None, limit=size, num_data=size, rng=rng, model=model)
    flow = _flow.Flow(model, examples)
    with _layers.all_or_nothing(model):
        orthogonal(model, seed=seed)
        for layer in flow.in_order(layers):
            moments = [
                _moments(outputs_at_mean(layer, ops.on_device(flow.inputs_of(layer, batch))))
                for batch in flow.batches(size)
            ]
            count, total, squares = np.sum(moments, axis=0)
            if (variance := squares / count - (total / count) ** 2) > 0:
                layer.kernel.assign(layer.kernel / math.sqrt(variance))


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

    Training starts from the current means, and changes the model's other trainable weights too.
    Give exactly one of `steps` and `seconds`.

    Args:
        model: A model that is compiled with a likelihood. Its optimizer is not used.
        x: The training inputs, or a dataset of `(x, y)` batches, of which a random sample of at
            most 0.5 GB is used.
        y: The targets, or None if `x` is a dataset.
        steps: How many steps to take.
        seconds: How long to train, not counting the tracing. The result then depends on the
            machine. I-BLM's paper gives this baseline as much time as I-BLM takes.
        batch_size: The number of examples in each step.
        learning_rate: The learning rate of Adam.
        likelihood: A likelihood, or a list or dict with one per head. By default it is read from
            the compiled loss.
        seed: The seed of the batches.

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
        require_compiled_likelihood(model)
    layers, rng = _layers.trainable_layers(model), np.random.default_rng(checks.seed(seed))
    if not layers:
        return
    examples = _flow.read(x, y, limit=None, num_data=layers[0].num_data, rng=rng, model=model)
    layers = _flow.Flow(model, examples).in_order(layers)
    with _layers.all_or_nothing(model):
        step = _map_step(model, layers, likelihood or read_compiled_loss(model), optimizer)
        taken, deadline = 0, math.inf
        while taken < most_steps and time.monotonic() < deadline:
            rows = (taken * batch_size + np.arange(batch_size)) % len(examples)
            step(*examples.take(rows))
            taken, deadline = taken + 1, min(deadline, time.monotonic() + duration)
        for layer in layers:
            for name, gaussian in gaussians_of(layer).items():
                _layers.assign(layer, name, gaussian.mean.numpy(), _MAP_VARIANCE)


def _start(model: keras.Model, start: Callable[[MeanFieldLinear], tuple[Any, float]]) -> None:
    """`start` gives a kernel's means and variance. A bias gets mean 0 and that variance."""
    layers = _layers.trainable_layers(model)
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(f"`model` must be built. Received: the unbuilt layers {unbuilt}")
    with _layers.all_or_nothing(model):
        for layer in layers:
            mean, variance = start(layer)
            _layers.assign(layer, "kernel", mean, variance)
            if layer.use_bias:
                _layers.assign(layer, "bias", 0.0, variance)


def _moments(outputs: Tensor) -> tuple[float, float, float]:
    values = np.asarray(outputs, np.float64)
    return values.size, values.sum(), np.square(values).sum()


def _map_step(
    model: keras.Model,
    layers: list[MeanFieldLinear],
    likelihood: Likelihoods,
    optimizer: keras.Optimizer,
) -> Callable[[Nest, Nest], None]:
    """A compiled step on `(x, y)`, which leaves the scales and the wrapped layers' means fixed."""
    fixed = set()
    for layer in mean_field_layers(model):
        for gaussian in gaussians_of(layer).values():
            fixed.add(id(gaussian.raw_scale))
            if not isinstance(layer, MeanFieldLinear):
                fixed.add(id(gaussian.mean))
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
        # The likelihoods are called as losses, so that this minimises what `fit` will.
        heads = scored_heads(model, likelihood, outputs, y)
        terms = [scorer(*arguments) for scorer, *arguments in heads]
        terms += [-prior.log_prob(ops.convert(v)) / prior.num_data for v, prior in variable_priors]
        return sum(ops.cast(term, terms[0].dtype) for term in terms)

    return autodiff.minimizer(loss, model, variables, optimizer)
