"""A layer's KL as a regularizer of its weights.

`add_loss` would count the KL once per call of a shared layer, and in a frozen layer too. Keras
calls a regularizer once per step, and only while its weight is trainable.
"""

from collections.abc import Callable, Sequence

import keras

from tfp_bdl._backend import compiling, keras_internals, ops
from tfp_bdl._base.types import Tensor


class KLRegularizer(keras.regularizers.Regularizer):
    """Adds a whole layer's KL to the loss, through the first trainable one of its `carriers`.

    The carriers are the layer's weights that have such a regularizer, one each. So freezing some of
    them neither loses the KL nor counts it twice. A regularizer that the weight already had still
    counts.
    """

    def __init__(
        self,
        variable: keras.Variable,
        carriers: Sequence[keras.Variable],
        penalty: Callable[[keras.Variable], Tensor],
    ) -> None:
        self._variable, self._carriers, self._penalty = variable, carriers, penalty
        self._users_own = variable.regularizer

    @compiling.as_written
    def __call__(self, value: Tensor) -> Tensor:
        if keras_internals.is_emptied(self._variable):
            raise ValueError(
                "In a `train_step` of your own on JAX, the KL can be had only inside the forward "
                "pass. Call `stateless_call(..., return_losses=True)` and add its losses to "
                "`self.loss(y, y_pred)`; or call `compute_loss_and_updates`."
            )
        floatx = keras.config.floatx()
        own = ops.cast(self._users_own(value), floatx) if self._users_own else ops.zeros([], floatx)
        if self._variable is not next(each for each in self._carriers if each.trainable):
            return own
        return own + ops.cast(self._penalty(self._variable), floatx)


def carries_kl(variable: keras.Variable) -> bool:
    return isinstance(variable.regularizer, KLRegularizer)
