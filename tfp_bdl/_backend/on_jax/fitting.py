"""What can be seen and done of a running `fit`, from its step and from its callbacks."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import keras

from tfp_bdl._backend import keras_internals, ordering, probes, programs
from tfp_bdl._backend.on_jax import compiling, donation, graphs, tracers
from tfp_bdl._backend.probes import FitCall, LostProbeError
from tfp_bdl._base.types import Nest, Tensor

_HOOK = "_aggregate_additional_loss"
_inputs: weakref.WeakKeyDictionary[keras.Model, Nest] = weakref.WeakKeyDictionary()


def training_batch() -> Tensor | None:
    return probes.rows_of(probes.step_data())


def batch_of_any_step() -> Tensor | None:
    """Only its length is read, which a trace knows."""
    return training_batch()


def is_in_train_step() -> bool:
    return probes.step_data() is not None


def is_in_trace_of_step(tensor: Tensor) -> bool:
    batch = jax.tree.leaves(probes.step_data(probes.STEPS))
    return bool(batch) and tracers.trace_of(tensor) is tracers.trace_of(batch[0])


def fit_of_step() -> FitCall | None:
    return probes.running_fit()


def has_other_workers(model: keras.Model) -> bool:
    return jax.process_count() > 1


def protect_weights(model: keras.Model) -> None:
    donation.protect(model)


def reshuffle(fit: FitCall, seed_of_pass: Callable[[], int]) -> None:
    """Keras 3.16 seeds each pass with its number in this `fit`, so every `fit` has one order."""
    iterator, model = fit.epoch_iterator, fit.model
    if not hasattr(iterator, "_get_iterator"):
        raise LostProbeError("where `fit` starts a pass over the data")
    start_pass = iterator._get_iterator

    def start_seeded_pass() -> Any:
        donation.sync(model)
        iterator.data_adapter._epoch = seed_of_pass()
        return start_pass()

    iterator._get_iterator = start_seeded_pass


def while_scoring(action: Callable[[], None]) -> None:
    """Regularizers run before `compute_loss` here, which then calls a hook on each penalty."""
    if (found := probes.locals_of("compute_loss_and_updates", "self", "x")) is None:
        return
    model, x = found
    if not hasattr(type(model), _HOOK):
        raise LostProbeError("where `compute_loss` adds the penalties")
    hook = vars(model).get(_HOOK)
    if not isinstance(hook, _Pending) or hook.x is not x:  # A pass that dropped its penalties.
        hook = vars(model)[_HOOK] = _Pending(model, x)
    hook.actions.append(action)


def is_squashed(outputs: Any) -> bool:
    """A model that Keras is scoring is traced anew, so it is refused before `fit` empties it.

    The outputs have no history in the pass that builds the loss.
    """
    if not isinstance(outputs, jax.core.Tracer):
        return keras_internals.is_squashed(outputs)
    probes.require_method("_compute_loss")
    model, x, heads = probes.locals_of("_compute_loss", "self", "x", "y_pred") or (None,) * 3
    places = [i for i, head in enumerate(keras.tree.flatten(heads)) if head is outputs]
    if not places:
        return tracers.is_squashed(outputs)
    program = graphs.Program(lambda: keras.tree.flatten(_called(model, x)), [])
    return places[0] < len(program.outputs) and programs.is_squashed(program.outputs[places[0]])


def mask_in_metric(outputs: Any) -> Tensor | None:
    """A training step loses the masks as it takes the gradient, so they are computed anew.

    The compiler drops the rest of that pass.
    """
    mask, names = (
        keras_internals.mask_of(outputs),
        ("trainable_variables", "non_trainable_variables"),
    )
    if mask is not None or len(getattr(outputs, "shape", ())) < 3:
        return mask
    if (found := probes.locals_of("train_step", "self", "x", "y_pred", *names)) is None:
        return None
    model, x, heads, *values = found
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    pairs = list(zip(variables, [*values[0], *values[1]], strict=True))
    with keras.StatelessScope(pairs, initialize_variables=False):
        again = keras.tree.flatten(_called(model, x))
    twins = zip(keras.tree.flatten(heads), again, strict=False)
    return next((keras_internals.mask_of(new) for old, new in twins if old is outputs), None)


def build(model: keras.Model, fit: FitCall) -> None:
    """`fit` has made them all before its first hook."""


def output_specs(model: keras.Model, fit: FitCall) -> Nest:
    with ordering.unmoved(fit.x):
        batch = fit.ask_adapter(lambda adapter: next(iter(adapter.get_jax_iterator())))
    x = keras.utils.unpack_x_y_sample_weight(batch)[0]
    return (
        _called(model, x) if model.run_eagerly else jax.eval_shape(lambda x: _called(model, x), x)
    )


def note_step() -> None:
    if (found := probes.locals_of("train_step", "self", "x")) is not None:
        _inputs[found[0]] = compiling.batch_specs(found[1])


def has_added_loss(model: keras.Model) -> bool:
    """A step leaves no such loss behind, so the model is traced anew on its inputs."""
    losses: list[Tensor] = []
    if model in _inputs and not compiling.must_run_eagerly(model):
        jax.eval_shape(lambda x: _called(model, x, losses), _inputs[model])
    return bool(losses)


def recover(fit: FitCall) -> None:
    """`fit` empties the variables before a step, and leaves them so if tracing that raises."""
    model = fit.local("self")
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    for variables, values in zip(
        (*groups, model.metrics_variables), fit.local("state") or (), strict=False
    ):
        for variable, value in zip(variables, values, strict=True):
            if variable._value is None and not value.is_deleted():
                variable.assign(value)


class _Pending:
    """It stands in for the model's hook until that is first called, in the pass on `x`."""

    def __init__(self, model: keras.Model, x: Nest) -> None:
        self._model, self.x, self.actions = model, x, list[Callable[[], None]]()

    def __call__(self, loss: Tensor) -> Tensor:
        del vars(self._model)[_HOOK]
        found = probes.locals_of("compute_loss_and_updates", "x")
        for action in self.actions if found is not None and found[0] is self.x else ():
            action()
        return getattr(self._model, _HOOK)(loss)


def _called(model: keras.Model, x: Nest, losses: list[Tensor] | None = None) -> Nest:
    """Its outputs, from a pass that leaves nothing behind. With `losses`, as in training."""
    pairs, is_training = [(each, each.value) for each in model.variables], losses is not None
    with keras.StatelessScope(pairs, is_training, initialize_variables=False) as scope:
        outputs = keras_internals.shallow_copy(model)(x, training=is_training)
    if losses is not None:
        losses += scope.losses
    return outputs
