"""scikit-learn estimators over `tfp_bdl.sample`. They need the extra `sklearn`."""

from typing import TYPE_CHECKING, Any

from tfp_bdl._backend import late

if TYPE_CHECKING:
    from tfp_bdl.sklearn._estimators import BayesianClassifier, BayesianRegressor

__all__ = ["BayesianClassifier", "BayesianRegressor"]


def __getattr__(name: str) -> Any:
    """The estimators subclass scikit-learn's, so `import tfp_bdl` must not define them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    late.require_extra("sklearn", "sklearn", package="scikit-learn")
    from tfp_bdl.sklearn import _estimators

    return getattr(_estimators, name)
