"""`Posterior`, and how its draws are run to predict, score and serve."""

from tfp_bdl._posterior.evaluation import constant_losses, example_losses
from tfp_bdl._posterior.per_draw import (
    FEWEST_DRAWS,
    LARGEST_R_HAT,
    Batches,
    HeadDraws,
    ModelDraws,
    bulk_size,
    chain_labels,
    cycle_labels,
    draw_groups,
    held_in_memory,
    median_of_finite,
    read_draws,
    replayable_inputs,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._posterior.posterior import Posterior, draws_of, serve
from tfp_bdl._posterior.predicting import BATCH_SIZE, require_posterior_likelihood
from tfp_bdl._posterior.sources import (
    SHARED_SEED,
    advice_on_seeds,
    by_position,
    chains_sharing_a_seed,
    gaussian_draws,
    is_from_sample,
    optimized_starts,
)
