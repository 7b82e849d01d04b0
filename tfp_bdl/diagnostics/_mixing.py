"""R-hat and effective sample size of each prediction."""

from collections.abc import Callable, Sequence

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs
from tfp_bdl._model.heads import PerHead
from tfp_bdl.posterior import Posterior, _per_draw
from tfp_bdl.posterior._agreement import FEWEST_DRAWS, bulk_size, split_r_hat

Statistic = Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]


def r_hat(
    posterior: Posterior,
    x: Inputs,
    *,
    across: str = "chains",
    batch_size: int = _per_draw.BATCH_SIZE,
) -> PerHead:
    """The split, rank-normalised R-hat of each prediction.

    It is near 1 where the halves of all the chains agree, in location and in spread. The draws'
    shares play no part, and longer chains lose their first draws.

    Vehtari et al. 2021, [Rank-Normalization, Folding, and Localization: An Improved R-hat for
    Assessing Convergence of MCMC](https://arxiv.org/abs/1903.08008).

    Args:
        posterior: With at least four draws in each chain.
        x: The inputs to predict on; a few hundred are enough.
        across: `"chains"`, or `"cycles"`, which treats each cycle as a chain. Then a large value is
            no fault: it says that the cycles found different functions, as they are meant to.
        batch_size: Examples per pass of the model.

    Returns:
        An array shaped as `Prediction.mean()`; for several heads, one per head. It is NaN at masked
            steps, and where no draw differs from another.
    """
    checks.one_of("across", across, ("chains", "cycles"))
    return _of_predictions(split_r_hat, posterior, x, across, batch_size)


def effective_sample_size(
    posterior: Posterior, x: Inputs, *, batch_size: int = _per_draw.BATCH_SIZE
) -> PerHead:
    """How many independent draws each prediction is worth, over all chains: the bulk ESS.

    TFP's estimator tapers long lags, so where chains do not mix it gives up to twice ArviZ's small
    figure. The draws' shares play no part, and longer chains lose their first draws.

    Vehtari et al. 2021, [Rank-Normalization, Folding, and Localization: An Improved R-hat for
    Assessing Convergence of MCMC](https://arxiv.org/abs/1903.08008).

    Args:
        posterior: With at least four draws in each chain.
        x: The inputs to predict on; a few hundred are enough.
        batch_size: Examples per pass of the model.

    Returns:
        An array shaped as `Prediction.mean()`; for several heads, one per head. It is NaN at masked
            steps, and where no draw differs from another.
    """
    return _of_predictions(bulk_size, posterior, x, "chains", batch_size)


def _of_predictions(
    statistic: Statistic, posterior: Posterior, x: Inputs, across: str, batch_size: int
) -> PerHead:
    _per_draw.check_posterior(posterior)
    chains = _per_draw.chains(posterior) if across == "chains" else _per_draw.cycles(posterior)
    lengths = [len(chain) for chain in chains]
    if min(lengths) < FEWEST_DRAWS:
        raise ValueError(
            f"`posterior` must have at least {FEWEST_DRAWS} draws in each of its {across}. "
            f"Received: {lengths} draws"
        )
    found = _per_draw.read(posterior, x, batch_size=batch_size)
    return found.pack(statistic(head.values, chains) for head in found.heads)
