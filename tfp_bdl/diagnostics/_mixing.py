"""How well chains and cycles mix, as seen in their predictions: R-hat, ESS and diversity."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial import distance

from tfp_bdl._base import Inputs, checks
from tfp_bdl._model import PerHead
from tfp_bdl._posterior import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    HeadDraws,
    Posterior,
    bulk_size,
    chain_labels,
    cycle_labels,
    draws_of,
    read_draws,
    split_r_hat,
)

_Statistic = Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]


def r_hat(
    posterior: Posterior,
    x: Inputs,
    *,
    across: str = "chains",
    batch_size: int = BATCH_SIZE,
) -> PerHead:
    """The split, rank-normalised R-hat of each prediction.

    R-hat is near 1 where the halves of all the chains agree, in location and in spread. The
    draws' shares are ignored, and longer chains are cut to the shortest by dropping early draws.

    Vehtari et al. 2021, [Rank-Normalization, Folding, and Localization: An Improved R-hat for
    Assessing Convergence of MCMC](https://arxiv.org/abs/1903.08008).

    Args:
        posterior: A posterior with at least four draws in each chain.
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
    posterior: Posterior, x: Inputs, *, batch_size: int = BATCH_SIZE
) -> PerHead:
    """How many independent draws each prediction is worth, over all chains: the bulk ESS.

    TFP's estimator tapers long lags, so where chains do not mix it gives up to twice ArviZ's small
    figure. The draws' shares are ignored, and longer chains are cut as for `r_hat`.

    Vehtari et al. 2021, [Rank-Normalization, Folding, and Localization: An Improved R-hat for
    Assessing Convergence of MCMC](https://arxiv.org/abs/1903.08008).

    Args:
        posterior: A posterior with at least four draws in each chain.
        x: The inputs to predict on; a few hundred are enough.
        batch_size: Examples per pass of the model.

    Returns:
        An array shaped as `Prediction.mean()`; for several heads, one per head. It is NaN at masked
            steps, and where no draw differs from another.
    """
    return _of_predictions(bulk_size, posterior, x, "chains", batch_size)


@dataclasses.dataclass(frozen=True)
class Diversity:
    """How the predictions of a posterior's cycles differ.

    Attributes:
        between_cycles: The share of the predictions' variance over draws that lies between cycles.
            Near 1, more cycles will help and more samples per cycle will not. Independent draws
            give about 1 / samples per cycle.
        disagreement: `[cycles, cycles]`. For a classifier, the share of labels on which two cycles
            differ; otherwise the root mean square difference of their means.
    """

    between_cycles: float
    disagreement: np.ndarray

    def __repr__(self) -> str:
        cycles = len(self.disagreement)
        mean = self.disagreement.sum() / max(cycles * (cycles - 1), 1)
        return (
            f"Diversity(cycles={cycles}, between_cycles={self.between_cycles:.3g}, "
            f"mean_disagreement={mean:.3g})"
        )


def cycle_diversity(posterior: Posterior, x: Inputs, *, batch_size: int = BATCH_SIZE) -> PerHead:
    """How much of the predictions' variance lies between cycles, and how the cycles disagree.

    A chain without cycles counts as one cycle, so this also compares the members of an ensemble.

    Args:
        posterior: A posterior with at least two cycles or chains.
        x: The inputs to predict on.
        batch_size: Examples per pass of the model.

    Returns:
        A `Diversity`; for several heads, one per head, in the structure of the outputs.
    """
    cycles = _groups(posterior, "cycles")
    if len(cycles) < 2:
        raise ValueError(checks.message("posterior", "of two cycles or chains, or more", posterior))
    found = read_draws(posterior, x, batch_size=batch_size)
    return found.pack(
        Diversity(variance_between_cycles(head.values, cycles), _disagreement(head, cycles))
        for head in found.heads
    )


def variance_between_cycles(values: np.ndarray, cycles: Sequence[np.ndarray]) -> float:
    """The share of the variance over draws that lies between the cycles."""
    total = np.nansum(_variance(values)) * len(values)
    within = sum(np.nansum(_variance(values[cycle])) * len(cycle) for cycle in cycles)
    return float(1 - within / total) if total else np.nan


def drift_cosine(values: np.ndarray, cycles: Sequence[np.ndarray]) -> float:
    """The mean cosine between one cycle's move and the next's: -0.5 if cycles are independent."""
    moves = np.diff([values[cycle].mean(axis=0) for cycle in cycles], axis=0)
    moves /= np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), 1e-30)
    return float(np.sum(moves[1:] * moves[:-1], axis=1).mean())


def variance_over_noise(head: HeadDraws, rows: np.ndarray) -> float:
    """The variance of some draws' predictions, divided by the noise's variance, per example.

    A posterior of N examples at temperature T has about T / N for each parameter that the data
    determines.
    """
    values, prediction = head.values[rows], head.prediction
    if prediction is None:
        return np.nan
    mean = values.mean(axis=0, dtype=np.float64)
    if prediction.task == "regression":
        try:
            noise = prediction.aleatoric()
        except NotImplementedError:
            return np.nan
    else:
        noise = mean * (1 - mean) if prediction.task == "binary" else mean
    if noise.shape != mean.shape or not np.isfinite(noise).all(where=~np.isnan(mean)):
        return np.nan
    return float(np.nansum(_variance(values) / np.maximum(noise, 1e-30)) / len(mean))


def _of_predictions(
    statistic: _Statistic, posterior: Posterior, x: Inputs, across: str, batch_size: int
) -> PerHead:
    chains = _groups(posterior, across)
    lengths = [len(chain) for chain in chains]
    if min(lengths) < FEWEST_DRAWS:
        raise ValueError(
            f"`posterior` must have at least {FEWEST_DRAWS} draws in each of its {across}. "
            f"Received: {lengths} draws"
        )
    found = read_draws(posterior, x, batch_size=batch_size)
    return found.pack(statistic(head.values, chains) for head in found.heads)


def _groups(posterior: Posterior, across: str) -> list[np.ndarray]:
    """The positions of the draws of each chain, or of each cycle."""
    draws_of(posterior)  # Refuses anything that is not a posterior.
    return chain_labels(posterior) if across == "chains" else cycle_labels(posterior)


def _variance(values: np.ndarray) -> np.ndarray:
    return values.var(axis=0, dtype=np.float64)


def _disagreement(head: HeadDraws, cycles: Sequence[np.ndarray]) -> np.ndarray:
    means = np.stack([head.values[cycle].mean(axis=0) for cycle in cycles])
    task = head.prediction.task if head.prediction else "regression"
    counts = ~np.isnan(means[0])
    if task == "regression":
        distances = distance.pdist(means[:, counts]) / np.sqrt(counts.sum())
    else:
        labels = means[:, counts] > 0.5 if task == "binary" else means[:, counts[..., 0]].argmax(-1)
        distances = distance.pdist(labels, "hamming")
    return distance.squareform(distances)
