"""Whole jobs in one call: `sample`, `laplace` and `conformalize`."""

from tfp_bdl._inference.closing import ADVICE_ON_BASELINES, Comparison, compare_with_baselines
from tfp_bdl._inference.conformal import Conformal, conformalize
from tfp_bdl._inference.laplace_fit import laplace
from tfp_bdl._inference.sampling import sample
