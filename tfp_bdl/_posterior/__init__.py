"""`Posterior`, and how its draws are run to predict, score and serve."""

from tfp_bdl._posterior.per_draw import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    LARGEST_R_HAT,
    Batches,
    HeadDraws,
    ModelDraws,
    bulk_size,
    chain_labels,
    check_posterior,
    cycle_labels,
    draw_groups,
    input_columns,
    median_of_finite,
    read_draws,
    replayable_inputs,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._posterior.posterior import Posterior, draws_of, held_in_memory, log_likelihoods
from tfp_bdl._posterior.predicting import require_posterior_likelihood
from tfp_bdl._posterior.sources import GaussianDraws, by_position

__all__ = [
    "BATCH_SIZE",
    "FEWEST_DRAWS",
    "LARGEST_R_HAT",
    "Batches",
    "GaussianDraws",
    "HeadDraws",
    "ModelDraws",
    "Posterior",
    "bulk_size",
    "by_position",
    "chain_labels",
    "check_posterior",
    "cycle_labels",
    "draw_groups",
    "draws_of",
    "held_in_memory",
    "input_columns",
    "log_likelihoods",
    "median_of_finite",
    "read_draws",
    "replayable_inputs",
    "require_posterior_likelihood",
    "scalar_columns",
    "split_r_hat",
]
