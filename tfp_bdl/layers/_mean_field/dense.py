"""The mean-field dense layer."""

from typing import Any

import keras

from tfp_bdl import priors
from tfp_bdl._base import checks
from tfp_bdl._base.configs import arguments_in
from tfp_bdl._base.types import Shape, Tensor
from tfp_bdl.layers._mean_field.base import DEFAULT_SCALE, MeanFieldLayer
from tfp_bdl.layers._types import Activation, Constraint, Initializer


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class MeanFieldDense(MeanFieldLayer):
    """`keras.layers.Dense` with an independent Gaussian posterior on each weight.

    It samples in every call, whatever `training` is, so predict with `Posterior.from_model`. It
    adds `kl_weight * KL / num_data` to the loss, once, so that with a likelihood as the loss `fit`
    maximises the ELBO.

    Input shape `[examples, ..., inputs]`, output shape `[examples, ..., units]`.

    The method is that of Blundell et al. 2015, [Weight Uncertainty in Neural
    Networks](https://arxiv.org/abs/1505.05424). The other two estimators are from Kingma, Salimans
    & Welling 2015, [Variational Dropout and the Local Reparameterization
    Trick](https://arxiv.org/abs/1506.02557), and Wen et al. 2018, [Flipout: Efficient
    Pseudo-Independent Weight Perturbations on Mini-Batches](https://arxiv.org/abs/1803.04386).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> x = np.linspace(-1, 1, 256)[:, np.newaxis]
    >>> layer = bdl.layers.MeanFieldDense(1, num_data=len(x))
    >>> model = keras.Sequential([keras.Input((1,)), layer])
    >>> model.compile(keras.optimizers.SGD(0.1), bdl.likelihoods.Normal(0.5))
    >>> history = model.fit(x, 2 * x, epochs=8, verbose=0)
    >>> sorted(history.history), round(layer.kernel_posterior.mean().numpy().item())
    (['kl', 'loss', 'nll'], 2)

    Args:
        units: The number of outputs.
        num_data: The number of training examples. `fit` refuses one that it sees to be wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. Neither None nor `Hierarchical` will do.
        kl_weight: What multiplies the KL; 1 is the Bayesian posterior. It can be set at any time,
            or driven by `callbacks.KLAnnealing`.
        estimator: What a training step samples. `"local"` reparameterisation draws each output from
            its own Gaussian, and has the least gradient noise. `"sampling"` draws one set of
            weights for the batch, and has the most. `"flipout"` draws one perturbation, with random
            signs for each example, and lies between them. In a trace of your own, or where a slope
            in the inputs may be taken, `"local"` gives way to `"sampling"`.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses it, since the data would leave the scales at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: For the kernel's means; He's normal by default.
        bias_initializer: For the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: Sets the default means and the noise.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.

    Attributes:
        kernel: The kernel's means.
        bias: The bias's means, or None.
        kernel_raw_scale: Its softplus is the kernel's standard deviations.
        bias_raw_scale: Its softplus is the bias's.
    """

    def __init__(
        self,
        units: int,
        *,
        num_data: int,
        activation: Activation = None,
        use_bias: bool = True,
        prior: priors.PriorSpec = priors.DEFAULT,
        kl_weight: float = 1.0,
        estimator: str = "local",
        use_mean: bool = False,
        initial_scale: float = DEFAULT_SCALE,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = "zeros",
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        shared = arguments_in(locals())
        del shared["units"]
        super().__init__(**shared)
        self.units = checks.integer("units", units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self._build_weights((input_shape[-1], self.units))
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return keras.ops.matmul(inputs, kernel)
