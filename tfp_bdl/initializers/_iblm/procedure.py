"""Iterative Bayesian linear modelling (Rossi, Michiardi & Filippone 2019)."""

import keras
import numpy as np

from tfp_bdl._base.progress import Progress
from tfp_bdl._base.types import Inputs, Targets, Verbose
from tfp_bdl.initializers import _assigning, _examples, _flow
from tfp_bdl.initializers._iblm import (
    design_rows,
    hidden_layers,
    linking,
    output_layers,
    regressed_head,
)
from tfp_bdl.initializers._iblm.settings import DEFAULT_ALPHA, DEFAULT_NOISE_VARIANCE, Settings
from tfp_bdl.layers._mean_field.base import MeanFieldLayer
from tfp_bdl.likelihoods._likelihood import Likelihoods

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
    settings = Settings.among(locals())
    if layers := _assigning.trainable_layers(model):
        initialize(model, layers, x, y, settings)


def initialize(
    model: keras.Model, layers: list[MeanFieldLayer], x: Inputs, y: Targets, settings: Settings
) -> None:
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.verbose, len(layers), unit="layer", title="I-BLM")
    progress.advance(0)
    limit = settings.max_examples or (_EXAMPLES_BEHIND_HIDDEN_LAYERS if len(layers) > 1 else None)
    examples = _examples.read(x, y, limit=limit, num_data=layers[0].num_data, rng=rng, model=model)
    flow = _flow.Flow(model, examples, rng)
    layers = flow.in_order(layers)
    heads = regressed_head.of(model, flow.probe_outputs, settings.likelihood)
    links = linking.find(flow, layers, heads)
    pending, norms = list(links.locations), _assigning.untouched_norms(model)
    noises = []
    with _assigning.all_or_nothing(model):
        for layer in layers:
            flow.calibrate(norms)
            if layer in links.locations:
                noise = output_layers.fit(flow, layer, links, pending, settings=settings, rng=rng)
                noises.append((links.locations[layer], noise))
                pending.remove(layer)
            elif layer not in links.scales:
                design_rows.assign(layer, hidden_layers.fit(flow, layer, heads, settings, rng))
            progress.advance()
        for link, noise in noises:
            output_layers.set_noise(links, link, noise)
        if layers[-1] not in links.locations:
            flow.calibrate(norms)
    progress.finish()
