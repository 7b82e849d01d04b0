"""Iterative Bayesian linear modelling (Rossi, Michiardi & Filippone 2019)."""

import math
from typing import Any

import keras
import numpy as np

from tfp_bdl._base import Inputs, Progress, Targets, Verbose
from tfp_bdl.initializers import _assigning, _flow, _heads, _output_layers, _regression
from tfp_bdl.initializers._flow import Flow
from tfp_bdl.initializers._heads import Head, dirichlet
from tfp_bdl.initializers._regression import (
    DEFAULT_ALPHA,
    DEFAULT_NOISE_VARIANCE,
    Fit,
    IBLMSettings,
)
from tfp_bdl.layers import MeanFieldLayer
from tfp_bdl.likelihoods import Likelihoods

# MERGED hidden_layers:
# I-BLM for a hidden layer: each unit regresses one target on a batch of its own.


def fit(
    flow: Flow,
    layer: MeanFieldLayer,
    heads: list[Head],
    settings: IBLMSettings,
    rng: np.random.Generator,
) -> Fit:
    rows, targets, is_label, positions = _pool(flow, layer, heads, settings, rng)
    size = min(settings.batch_size, len(rows))
    # With replacement, so that the units differ even where the pool is a single batch.
    batches = rng.integers(len(rows), size=(targets.shape[1], size))
    y, variance = _transform(targets, is_label, settings)
    y, variance = (np.take_along_axis(array.T, batches, axis=1) for array in (y, variance))
    if not settings.literal:
        y = (y - y.mean(axis=1, keepdims=True)) * rng.choice([-1, 1], (len(y), 1))
    # A unit sees `size` patches. Each is weighted up, so that together they count as much as all
    # the patches of `batch_size` examples would.
    w = positions * min(settings.batch_size, len(flow.examples)) / size / variance
    fits = []
    for units, x in _regression.by_group(layer, rows):
        found = _regression.on_own_batches(
            x, batches[units], y[units], w[units], _regression.fan_in(layer)
        )
        if layer.kernel.ndim > 2 and settings.rescale_filters and not settings.literal:
            # One patch explains little of its image's target, so the fitted means are small, and
            # the activations would shrink with each layer. Scale them to variance 1.
            spread = (x @ found.mean).std(axis=0)
            found = Fit(found.mean / np.where(spread > 1e-6, spread, 1), found.variance)
        fits.append(found)
    mean, variance = (np.concatenate(parts, axis=1) for parts in zip(*fits, strict=True))
    # A constant target gives a unit means of zero, from which training could not move it. Such a
    # unit keeps its random initial means.
    is_constant = np.abs(y).max(axis=1) < 1e-6
    mean[: _regression.fan_in(layer), is_constant] = layer.kernel.numpy().reshape(-1, len(y))[
        :, is_constant
    ]
    return Fit(mean, variance)


def _pool(
    flow: Flow,
    layer: MeanFieldLayer,
    heads: list[Head],
    settings: IBLMSettings,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Rows; targets `[rows, units]`; whether each unit's is a label; positions per example."""
    calls = flow.shapes[layer][: 1 if layer.kernel.ndim > 2 else None]
    positions = sum(math.prod(shape[:-1]) for shape in calls)
    wanted = min(settings.pool_size, _regression.most_rows(layer))
    # The patches of one example are correlated, so take a few from each of many examples.
    count = min(max(settings.batch_size, wanted // positions), wanted, len(flow.examples))
    each = min(positions, wanted // count)
    rows, targets, choice = [], [], None
    for batch in flow.batches(count):
        inputs, outputs = flow.inputs_and_layout(layer, batch)
        patches = _regression.Patches(layer, inputs)
        examples = np.repeat(np.arange(len(inputs)), each)
        is_all = each == positions
        places = (
            np.arange(len(examples)) % each
            if is_all
            else rng.integers(positions, size=len(examples))
        )
        read = [head.targets(batch.y, outputs) for head in heads]
        tables = [_table(values, patches.grid) for values in read]
        masks = [
            _table(h.is_scored(outputs, v.shape), patches.grid)
            for h, v in zip(heads, read, strict=True)
        ]
        counts = np.hstack([_at(mask, patches.grid, examples, places) for mask in masks]).any(
            axis=1
        )
        if not counts.any():
            continue
        examples, places = examples[counts], places[counts]
        rows.append(patches.at(examples, places))
        if choice is None:
            choice = _choose_columns(tables, layer.kernel.shape[-1], rng)
        columns = [_at(table, patches.grid, examples, places) for table in tables]
        targets.append(np.concatenate(columns, axis=1)[:, choice])
    if not rows:
        raise ValueError("The targets `y` must not all be masked. Received: only padding")
    is_label = np.concatenate(
        [[head.is_classifier] * table.shape[-1] for head, table in zip(heads, tables, strict=True)]
    )
    return np.concatenate(rows), np.concatenate(targets), is_label[choice], positions


def _table(targets: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Targets with a grid like the layer's keep it; the others become one row per example."""
    return targets if targets.ndim == len(grid) + 2 else targets.reshape(len(targets), -1)


def _at(table: np.ndarray, grid: tuple[int, ...], examples: Any, places: Any) -> np.ndarray:
    """Each row's targets: those of the nearest pixel or step, or else its example's."""
    if table.ndim == 2:
        return table[examples]
    axes = zip(np.unravel_index(places, grid), grid, table.shape[1:-1], strict=True)
    return table[(examples, *((2 * index + 1) * to // (2 * of) for index, of, to in axes))]


def _choose_columns(tables: list[np.ndarray], units: int, rng: np.random.Generator) -> np.ndarray:
    """A random column for each unit, using them all equally often."""
    count = sum(table.shape[-1] for table in tables)
    return rng.permutation(np.resize(rng.permutation(count), units))


def _transform(targets: np.ndarray, is_label: np.ndarray, settings: IBLMSettings) -> Any:
    """What the units regress on, and its noise variance."""
    (cold, cold_noise), (hot, hot_noise) = (dirichlet(value, settings.alpha) for value in (0, 1))
    values = targets.astype(np.float64)
    if not settings.literal:  # The defaults suit standardised targets.
        values = (values - values.mean(axis=0)) / np.where(
            np.ptp(values, axis=0), values.std(axis=0), 1
        )
    y = np.where(is_label, np.where(targets, hot, cold), values)
    return y, np.where(is_label, np.where(targets, hot_noise, cold_noise), settings.noise_variance)


# MERGED procedure


_EXAMPLES_BEHIND_HIDDEN_LAYERS = 8192


def iblm(
    model: keras.Model,
    x: Inputs,
    y: Targets = None,
    *,
    likelihood: Likelihoods = None,
    batch_size: int = 512,
    pool_size: int = 2048,
    max_examples: int | None = None,
    alpha: float = DEFAULT_ALPHA,
    noise_variance: float = DEFAULT_NOISE_VARIANCE,
    rescale_filters: bool = True,
    literal: bool = False,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> None:
    """Starts a compiled model's mean-field layers at Bayesian linear regressions on the targets.

    From the first layer to the last, each unit regresses a target on what the layers before it
    give. Its posterior starts at the factorised Gaussian closest to that regression's. A hidden
    unit takes a random target column, centred and with a random sign, and a prior of variance 1 /
    fan_in. An output unit takes its own target, the layer's prior and the likelihood's noise, so a
    linear regression model starts at the optimum of its ELBO, for `kl_weight=1`.

    It overwrites every trainable dense or convolutional mean-field layer, and warns that it leaves
    a `layers.MeanField` at its start. A noise scale that the model learns starts at the residuals',
    and BatchNorm layers that have seen no data get a batch's statistics. After an error the weights
    are as they were.

    Rossi, Michiardi & Filippone 2019, [Good Initializations of Variational Bayes for Deep
    Models](https://arxiv.org/abs/1810.08083). Class labels become targets by the Dirichlet
    transform of Milios et al. 2018, [Dirichlet-based Gaussian Processes for Large-scale Calibrated
    Classification](https://arxiv.org/abs/1805.10915).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(400, 1))
    >>> y = rng.normal(2 * x, 0.1)
    >>> layer = bdl.layers.MeanFieldDense(1, num_data=len(x))
    >>> model = keras.Sequential([keras.Input((1,)), layer])
    >>> model.compile("adam", bdl.likelihoods.Normal(0.1))
    >>> bdl.initializers.iblm(model, x, y, verbose=0)
    >>> slope = layer.kernel_posterior  # Before any training: 2, give or take 0.1 / sqrt(400).
    >>> print(slope.mean().numpy().round(1), slope.stddev().numpy().round(3))
    [[2.]] [[0.005]]

    Args:
        model: Of any kind, with any layers in between.
        x: The training inputs; or a dataset of `(x, y)` batches of one shape, which may repeat. It
            is read for one epoch, and sampled evenly to at most 0.5 GB.
        y: Their targets; None with a dataset.
        likelihood: What the targets are: `Normal`, `Laplace`, `Categorical` or `Bernoulli`, or a
            list or dict with one per head. By default it is read from the compiled loss. For any
            other loss, give the nearest of these.
        batch_size: The rows, examples or patches, in each hidden unit's regression.
        pool_size: The rows that are propagated to each hidden layer, to draw those batches from.
        max_examples: The size of the random sample of the data that is used. Output layers use all
            of it, weighted to count as `num_data`. By default 8,192, or all the data if there is
            only one layer to start.
        alpha: The Dirichlet transform's pseudo-count; e^-4 by default.
        noise_variance: Of the hidden units' regressions on real targets, once standardised; e^-2 by
            default.
        rescale_filters: Whether a hidden convolution's means are scaled to give outputs of variance
            1, which deep stacks of them need.
        literal: Whether to follow the paper to the letter, which leaves deep ReLU classifiers at
            chance: hidden targets as they are, and an output layer fitted like a hidden one.
        seed: Sets the batches, and the targets' columns and signs.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Raises:
        ValueError: If the loss is of another kind, an output layer has an activation that the
            likelihood does not undo, or the data does not reach a trainable mean-field layer.
        FloatingPointError: If a regression is not finite. Standardise the inputs and targets.
    """
    settings = IBLMSettings.among(locals())
    if layers := _assigning.trainable_layers(model):
        initialize_iblm(model, layers, x, y, settings)


def initialize_iblm(
    model: keras.Model, layers: list[MeanFieldLayer], x: Inputs, y: Targets, settings: IBLMSettings
) -> None:
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.verbose, len(layers), unit="layer", title="I-BLM")
    progress.advance(0)
    limit = settings.max_examples or (_EXAMPLES_BEHIND_HIDDEN_LAYERS if len(layers) > 1 else None)
    examples = _flow.read(x, y, limit=limit, num_data=layers[0].num_data, rng=rng, model=model)
    flow = _flow.Flow(model, examples, rng)
    layers = flow.in_order(layers)
    heads = _heads.of(model, flow.probe_outputs, settings.likelihood)
    links = _heads.find(flow, layers, heads)
    pending, norms = list(links.locations), _assigning.untouched_norms(model)
    noises = []
    with _assigning.all_or_nothing(model):
        for layer in layers:
            flow.calibrate(norms)
            if layer in links.locations:
                noise = _output_layers.fit(flow, layer, links, pending, settings=settings, rng=rng)
                noises.append((links.locations[layer], noise))
                pending.remove(layer)
            elif layer not in links.scales:
                _regression.assign(layer, fit(flow, layer, heads, settings, rng))
            progress.advance()
        for link, noise in noises:
            _output_layers.set_noise(links, link, noise)
        if layers[-1] not in links.locations:
            flow.calibrate(norms)
    progress.finish()
