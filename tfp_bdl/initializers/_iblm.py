"""I-BLM: iterative Bayesian linear modelling (Rossi, Michiardi & Filippone 2019)."""

import math

import keras
import numpy as np

from tfp_bdl._base import Inputs, Progress, Targets, Verbose, warn
from tfp_bdl.initializers import _flow, _heads, _layers
from tfp_bdl.initializers._layer_regressions import IBLMSettings, LayerRegressions
from tfp_bdl.layers import MeanFieldLinear
from tfp_bdl.likelihoods import Likelihoods

DEFAULT_ALPHA = math.exp(-4)
DEFAULT_NOISE_VARIANCE = math.exp(-2)
_EXAMPLES_FOR_SEVERAL_LAYERS = 8192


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

    From the first layer to the last, each unit regresses a target on the outputs of the layers
    before it. The unit's posterior starts at the factorised Gaussian closest to that regression's
    posterior. A hidden unit takes a random target column, centred and with a random sign, and a
    prior of variance 1 / fan_in. An output unit takes its own target, the layer's prior and the
    likelihood's noise. So with `kl_weight=1`, a linear regression model starts at its optimum.

    The function overwrites every trainable dense or convolutional mean-field layer. It leaves a
    `layers.MeanField` unchanged, with a warning. A noise scale that the model learns starts at the
    scale of the residuals, and BatchNorm layers that have seen no data get a batch's statistics.
    After an error, all the weights are as they were.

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
        model: A Keras model of any kind, with any layers between its mean-field ones.
        x: The training inputs; or a dataset of `(x, y)` batches of one shape, which may repeat. It
            is read for one epoch, and sampled evenly to at most 0.5 GB.
        y: The targets, or None if `x` is a dataset.
        likelihood: What the targets are: `Normal`, `Laplace`, `Categorical` or `Bernoulli`, or a
            list or dict with one per head. By default it is read from the compiled loss. For any
            other loss, give the nearest of these.
        batch_size: The number of rows (examples or patches) in each hidden unit's regression.
        pool_size: The number of rows at each hidden layer from which those batches are drawn.
        max_examples: The size of the random sample of the data that is used. Output layers use all
            of it, weighted to count as `num_data`. By default 8,192, or all the data if there is
            only one layer to start.
        alpha: The Dirichlet transform's pseudo-count; e^-4 by default.
        noise_variance: The noise variance in the hidden units' regressions on real targets, which
            are standardised first; e^-2 by default.
        rescale_filters: Whether a hidden convolution's means are fitted with a stronger ridge, and
            then scaled to give outputs of variance 1. Deep stacks of convolutions need this.
        literal: Whether to follow the paper exactly, using hidden targets as they are and fitting
            an output layer like a hidden one. That leaves deep ReLU classifiers at chance.
        seed: The seed of the batches, and of the targets' columns and signs.
        verbose: 1 shows a progress bar and 0 shows none. `"auto"` shows one after two seconds.

    Raises:
        ValueError: If the loss is of another kind, an output layer has an activation that the
            likelihood does not undo, or the data does not reach a trainable mean-field layer.
        FloatingPointError: If a regression is not finite. Standardise the inputs and targets.
    """
    settings = IBLMSettings.among(locals())
    if layers := _layers.trainable_layers(model):
        _initialize(model, layers, x, y, settings)


def iblm_on_new_layers(model: keras.Model, x: Inputs, y: Targets, settings: IBLMSettings) -> None:
    """As `iblm`, but it warns of layers that were trained or initialised, and leaves them alone."""
    layers = _layers.trainable_layers(model)
    new = [layer for layer in layers if _layers.is_new(layer)]
    if kept := [layer.name for layer in layers if layer not in new]:
        warn(
            f"I-BLM leaves {kept} alone, since they were trained or initialised before. "
            "`initializers.iblm` would overwrite them."
        )
    if new:
        _initialize(model, new, x, y, settings)


def _initialize(
    model: keras.Model, layers: list[MeanFieldLinear], x: Inputs, y: Targets, settings: IBLMSettings
) -> None:
    """As `iblm`, for some of the model's layers."""
    rng = np.random.default_rng(settings.seed)
    progress = Progress(settings.verbose, len(layers), unit="layer", title="I-BLM")
    progress.advance(0)
    limit = settings.max_examples or (_EXAMPLES_FOR_SEVERAL_LAYERS if len(layers) > 1 else None)
    examples = _flow.read(x, y, limit=limit, num_data=layers[0].num_data, rng=rng, model=model)
    flow = _flow.Flow(model, examples, rng)
    layers = flow.in_order(layers)
    heads = _heads.scored_by(model, flow.probe_outputs, settings.likelihood)
    links = _heads.find_links(flow, layers, heads)
    regressions = LayerRegressions(flow, heads, links, settings, rng)
    pending, norms = list(links.locations), _layers.untouched_norms(model)
    noises = []
    with _layers.all_or_nothing(model):
        for layer in layers:
            flow.calibrate(norms)
            if layer in links.locations:
                noise = regressions.start_output(layer, pending)
                noises.append((links.locations[layer].head, noise))
                pending.remove(layer)
            elif layer not in links.scales:
                regressions.start_hidden(layer)
            progress.advance()
        for head, noise in noises:
            regressions.start_noise(head, noise)
        if layers[-1] not in links.locations:
            flow.calibrate(norms)
    progress.finish()
