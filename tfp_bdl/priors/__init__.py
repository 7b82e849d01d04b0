"""Priors on a model's weights. All of them can be saved.

Every `prior` argument takes one of these:

- a `Prior`, for every trainable variable;
- a dict from regular expressions to priors. A variable takes the first prior whose pattern is
  found in its path, such as `"dense_1/kernel"`. Every variable and every pattern must match;
- the result of `around`, which is centred on a model's present weights;
- None, alone or as a value in the dict, which leaves the prior to the model's regularizers.

The default is `Normal(1.0)`, though `sample`, `laplace` and `AutoSGHMC` choose their own. A sampler
adds no default to a variable that has a regularizer, since that is its prior. A prior that you pass
counts on top of any regularizer.

A prior with bounded support, such as a half-normal, is refused, as is a Keras constraint on a
weight that is to have a posterior. Bound a weight by a function in the model, such as a softplus.
"""

from tfp_bdl.priors._families import Hierarchical, Laplace, Normal, Prior, StudentT
from tfp_bdl.priors._families import from_centre as from_centre
from tfp_bdl.priors._families import is_plain_normal as is_plain_normal
from tfp_bdl.priors._families import kl_from_normal as kl_from_normal
from tfp_bdl.priors._families import log_densities as log_densities
from tfp_bdl.priors._families import nearest_normal as nearest_normal
from tfp_bdl.priors._families import require_independent as require_independent
from tfp_bdl.priors._families import typical_scale as typical_scale
from tfp_bdl.priors._specs import DEFAULT as DEFAULT
from tfp_bdl.priors._specs import PriorSpec as PriorSpec
from tfp_bdl.priors._specs import around
from tfp_bdl.priors._specs import by_path as by_path
from tfp_bdl.priors._specs import check_spec as check_spec
from tfp_bdl.priors._specs import describe as describe
from tfp_bdl.priors._specs import describe_each as describe_each
from tfp_bdl.priors._specs import deserialize as deserialize
from tfp_bdl.priors._specs import factor_beside_loss as factor_beside_loss
from tfp_bdl.priors._specs import has_regularizer as has_regularizer
from tfp_bdl.priors._specs import require_unconstrained as require_unconstrained
from tfp_bdl.priors._specs import resolve as resolve
from tfp_bdl.priors._specs import serialize as serialize

__all__ = ["Hierarchical", "Laplace", "Normal", "Prior", "StudentT", "around"]
