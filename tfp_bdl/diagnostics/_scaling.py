"""Temperature scaling (Guo et al. 2017) of a whole mixture."""

import math

import numpy as np
from scipy import optimize

from tfp_bdl import metrics
from tfp_bdl._base import Inputs, Nest, Targets
from tfp_bdl._posterior import BATCH_SIZE, Posterior, read_draws
from tfp_bdl.likelihoods import Prediction, Tempered, untempered

_LOG_RANGE = math.log(100)


def scale_temperature(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    sample_weight: Nest = None,
    batch_size: int = BATCH_SIZE,
) -> Posterior:
    """Calibrates a posterior with the temperature that gives the least NLL on held-out data.

    This temperature is not the sampler's: it divides each draw's logits, or widens its noise,
    before the draws are averaged. The search runs from 0.01 to 100.

    Guo et al. 2017, [On Calibration of Modern Neural Networks](https://arxiv.org/abs/1706.04599).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(1000, 1))
    >>> y = rng.normal(x, 0.3)
    >>> identity = keras.layers.Dense(1, kernel_initializer="ones")
    >>> model = keras.Sequential([keras.Input((1,)), identity])
    >>> too_sure = bdl.likelihoods.Normal(0.1)
    >>> posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=too_sure)
    >>> scaled = bdl.diagnostics.scale_temperature(posterior, x, y)
    >>> [round(each.evaluate(x, y, verbose=0)["coverage_90"], 1) for each in (posterior, scaled)]
    [0.4, 0.9]

    Args:
        posterior: A posterior whose likelihood `likelihoods.Tempered` takes, which is any built-in
            one except `Poisson`.
        x: Inputs that neither training nor the final test uses, or a dataset with their targets.
        y: Their targets; None with a dataset.
        sample_weight: As for `Posterior.evaluate`.
        batch_size: Examples per pass of the model.

    Returns:
        A posterior with the same draws, and a `likelihoods.Tempered` for each head. `save` keeps
            that likelihood.

    Raises:
        ValueError: If the best temperature lies at an end of the search.
    """
    found = read_draws(posterior, x, y, sample_weight, batch_size=batch_size, targets=True)
    fitted = (
        head.prediction and _fit(head.prediction, head.y, head.sample_weight)
        for head in found.heads
    )
    return posterior.with_likelihood(found.pack(fitted))


def _fit(prediction: Prediction, y: Nest, sample_weight: Nest) -> Tempered:
    plain = untempered(prediction.likelihood)
    options = {"weights": prediction.weights, "mask": prediction.mask}

    def nll(log_temperature: float) -> float:
        likelihood = Tempered(plain, math.exp(log_temperature))
        tempered = Prediction(prediction.outputs, likelihood, **options)
        return metrics.nll(tempered, y, sample_weight=sample_weight)

    # A mixture's NLL is not convex in the temperature, so a grid brackets the minimum first.
    grid = np.linspace(-_LOG_RANGE, _LOG_RANGE, 9)
    scores = np.array([nll(point) for point in grid])
    best = int(np.argmin(scores))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = optimize.minimize_scalar(nll, bounds=bounds, options={"xatol": 1e-3})
    if min(scores[0], scores[-1]) <= found.fun + 1e-7:
        raise ValueError(
            "No temperature from 0.01 to 100 is best: the NLL is least at an end of that search. "
            "The held-out data may be too few, or part of the training data."
        )
    return Tempered(plain, math.exp(found.x))
