"""Likelihoods: Keras losses that say how the targets are distributed, given a model's outputs.

The loss is the batch mean of each example's negative log-likelihood, summed over its outputs. A
sample or class weight multiplies the log-likelihood of its example or target. Masked steps and
targets of weight 0 count for nothing, and are never read.

The built-in likelihoods have their own formulas, and run on either backend. You can define another
by subclassing `Likelihood` and returning a TensorFlow Probability distribution.
"""

from tfp_bdl.likelihoods._deviates import deviates_of_targets as deviates_of_targets
from tfp_bdl.likelihoods._deviates import ends_at as ends_at
from tfp_bdl.likelihoods._deviates import interval_at as interval_at
from tfp_bdl.likelihoods._distributions import Distribution as Distribution
from tfp_bdl.likelihoods._families import (
    Bernoulli,
    Categorical,
    Laplace,
    LogNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from tfp_bdl.likelihoods._likelihood import Likelihood
from tfp_bdl.likelihoods._likelihood import Likelihoods as Likelihoods
from tfp_bdl.likelihoods._likelihood import cast_outputs as cast_outputs
from tfp_bdl.likelihoods._likelihood import check_last_layer as check_last_layer
from tfp_bdl.likelihoods._likelihood import distribution_at as distribution_at
from tfp_bdl.likelihoods._likelihood import log_probs as log_probs
from tfp_bdl.likelihoods._likelihood import look_like_probabilities as look_like_probabilities
from tfp_bdl.likelihoods._likelihood import read_targets as read_targets
from tfp_bdl.likelihoods._likelihood import takes_draws as takes_draws
from tfp_bdl.likelihoods._mixture import Mixture as Mixture
from tfp_bdl.likelihoods._multivariate import MultivariateNormal
from tfp_bdl.likelihoods._normal_mixture import NormalMixture
from tfp_bdl.likelihoods._ordinal import Ordinal
from tfp_bdl.likelihoods._ordinal import RankedOrdinal as RankedOrdinal
from tfp_bdl.likelihoods._prediction import ModelPrediction as ModelPrediction
from tfp_bdl.likelihoods._prediction import Prediction as Prediction
from tfp_bdl.likelihoods._prediction import Scorer as Scorer
from tfp_bdl.likelihoods._prediction import class_probabilities as class_probabilities
from tfp_bdl.likelihoods._prediction import draw_means as draw_means
from tfp_bdl.likelihoods._quantiles import interval_covers as interval_covers
from tfp_bdl.likelihoods._special import inverse_softplus as inverse_softplus
from tfp_bdl.likelihoods._special import softplus as softplus
from tfp_bdl.likelihoods._targets import are_compatible as are_compatible
from tfp_bdl.likelihoods._targets import broadcast_weights as broadcast_weights
from tfp_bdl.likelihoods._targets import combine_weights as combine_weights
from tfp_bdl.likelihoods._targets import count_elements as count_elements
from tfp_bdl.likelihoods._targets import require_mask as require_mask
from tfp_bdl.likelihoods._targets import sum_per_example as sum_per_example
from tfp_bdl.likelihoods._targets import unpadded as unpadded
from tfp_bdl.likelihoods._tempered import Tempered
from tfp_bdl.likelihoods._tempered import of_probabilities as of_probabilities
from tfp_bdl.likelihoods._tempered import untempered as untempered
from tfp_bdl.likelihoods._units import HeadLayout as HeadLayout
from tfp_bdl.likelihoods._units import floor_for as floor_for
from tfp_bdl.likelihoods._units import head_layout as head_layout
from tfp_bdl.likelihoods._units import is_of_reals as is_of_reals
from tfp_bdl.likelihoods._units import with_floor as with_floor
from tfp_bdl.likelihoods._units import without_floor as without_floor
from tfp_bdl.likelihoods._widths import num_outputs as num_outputs
from tfp_bdl.likelihoods._wrappers import Censored, ZeroInflated

__all__ = [
    "Bernoulli",
    "Categorical",
    "Censored",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalMixture",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Tempered",
    "ZeroInflated",
]
