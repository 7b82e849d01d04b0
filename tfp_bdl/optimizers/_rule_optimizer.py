"""The one adapter from a `Rule` to Keras: slots for its state, compiled updates, and replicas."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, replicas, steps_taken
from tfp_bdl._base import Tensor, warn
from tfp_bdl._keras import FitCall, fitting, probes
from tfp_bdl._model import Watcher, derive_seed
from tfp_bdl._rules import Rule

# MERGED _shares:
# Weighting each replica's gradient by its share of the batch.


def weighted(gradients: Sequence[Any]) -> Sequence[Any]:
    """Gradients whose sum over replicas is that of the whole batch's mean loss.

    Keras averages the replicas' means, which is off where a batch does not split evenly. Only
    Keras's own `train_step` shows the batch; in any other the gradients are left as they are.
    """
    inputs = fitting.training_batch() if replicas.count() > 1 else None
    # A TPU runs one program, on equal shares, for all replicas.
    if inputs is None or compiling.is_in_xla():
        return gradients
    size = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
    weight = size * replicas.count() / replicas.total(size)
    return [None if g is None else compiling.scaled(g, weight) for g in gradients]


# MERGED _in_fit:
# What a `fit` needs at its start if it has one of our optimizers or callbacks.


def join_fit(fit: FitCall | None, *, is_reading: bool = False) -> None:
    """Protects the weights; for a sampler, also checks `num_data` and gives it fresh batches.

    It acts once in each `fit`. `is_reading` is that of `Watcher.check_num_data`.
    """
    if fit is None or (watcher := Watcher.of(fit)) is None or not watcher.is_first(join_fit):
        return
    optimizer = unwrapped(fit.model.optimizer)
    if (num_data := getattr(optimizer, "num_data", None)) is None:
        return
    _join_later_fits(fit.model)
    watcher.check_num_data(num_data, is_reading=is_reading)
    if fit.has_arrays and (fit.num_batches or 0) > 1:
        _shuffle_afresh(fit, optimizer)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer itself, also inside the wrapper that `mixed_float16` puts around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _shuffle_afresh(fit: FitCall, sampler: Any) -> None:
    """One order in every epoch would shift the posterior's mean.

    Each order is a function of the seed and the step, so a resumed run has the same ones.
    """
    if fit.shuffle and fit.shuffle != "batch":
        fitting.reshuffle(fit, lambda: derive_seed(sampler.seed, steps_taken(sampler)))
    else:
        warn(
            f"With `shuffle={fit.shuffle!r}` every epoch has the same batches of the arrays, which "
            "biases a sampler. Leave `shuffle` out."
        )


def _join_later_fits(model: keras.Model) -> None:
    """A step that is already traced does not call its optimizer, but each epoch calls this."""
    vars(model).setdefault("reset_metrics", functools.partial(_reset_metrics, model))


def _reset_metrics(model: keras.Model) -> None:
    join_fit(probes.running_fit())
    type(model).reset_metrics(model)


# MERGED _rule_optimizer


# It may be sparse. None stands for a variable that the loss does not touch.
Gradient: TypeAlias = Tensor | None
Gradients: TypeAlias = Sequence[Gradient]
# None stands for all that the optimizer was built with.
Variables: TypeAlias = Iterable[keras.Variable] | None


class RuleOptimizer(keras.optimizers.Optimizer):
    """A subclass sets `_rule` before it is built, and applies it in `_update`."""

    _rule: Rule[Any] = Rule()

    @property
    def variables(self) -> list[keras.Variable]:
        # On JAX this is all that `fit` asks of an optimizer before it empties the model.
        join_fit(probes.running_fit())
        return super().variables

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._build_for_rule(variables)

    @compiling.as_written
    def apply(self, grads: Gradients, trainable_variables: Variables = None) -> None:
        join_fit(fitting.fit_of_step(), is_reading=True)
        with compiling.after(grads):
            super().apply(self._weighted(grads), trainable_variables)

    @compiling.as_written
    def update_step(self, gradient: Gradient, variable: Any, learning_rate: Tensor) -> None:
        position = self._get_variable_index(variable)
        tag, extras = self._inputs_of_update(position)
        # Converting a sparse gradient sums its repeated rows, and lets noise reach every row.
        tensors = map(ops.convert, (gradient, self.iterations, learning_rate, *extras))
        self._fused_update(tag, variable, self._slots[position], *tensors)

    def _change_rule(self, rule: Rule[Any]) -> None:
        """Replaces the rule of a built optimizer, and its slots."""
        for slot in keras.tree.flatten(self._slots):
            self._tracker.untrack(slot)
        self._rule = rule
        with compiling.scope_of(self):
            self._build_for_rule(self._trainable_variables)

    def _build_for_rule(self, variables: Sequence[keras.Variable]) -> None:
        self._fused_update = compiling.FusedUpdates(self._update)
        with compiling.outside_trace():  # `apply` may be building it, inside a traced step.
            first = self._rule.init(ops.zeros([1], "float64"))
            self._state_type, self._slots = type(first), self._add_slots(variables, first)

    def _inputs_of_update(self, position: int) -> tuple[Hashable, Sequence[Any]]:
        """A tag, and the further tensors that `_update` takes for the variable at `position`.

        Variables share one trace of `_update` where they can. So the tag must hold every Python
        value that it reads and that can differ between them.
        """
        return None, ()

    def _update(self, *arguments: Any, **_: Any) -> None:
        """Applies the rule to one variable.

        The arguments are `(tag, variable, slots, gradient, iterations, learning_rate)`, and then
        the tensors from `_inputs_of_update`.
        """
        raise NotImplementedError

    def _weighted(self, grads: Gradients) -> Gradients:
        """What this replica adds to the sum over replicas."""
        return weighted(grads)

    def _read(self, slots: Sequence[Any]) -> Any:
        return self._state_type(*map(ops.convert, slots))

    def _has_slots(self, variable: keras.Variable) -> bool:
        return True

    def _add_slots(self, variables: Sequence[keras.Variable], first: Any) -> list[list[Any]]:
        """For each variable, a slot for each field of `first`, the state of a single weight."""
        slots: list[dict[str, keras.Variable]] = [{} for _ in variables]
        # Optimizers are saved by position: all slots of the weights' shapes, then all scalars.
        for rank in (1, 0):
            fields = {k: np.asarray(v).item() for k, v in first._asdict().items() if v.ndim == rank}
            for variable, own in zip(variables, slots, strict=True):
                if self._has_slots(variable):
                    own |= {k: self._add_slot(variable, k, v, rank) for k, v in fields.items()}
        return [[own[name] for name in first._fields if own] for own in slots]

    def _add_slot(self, variable: keras.Variable, name: str, value: float, rank: int) -> Any:
        initializer = keras.initializers.Constant(value) if value else "zeros"
        is_wide = ops.dtype_of(variable) in ("float32", "float64")
        if rank and is_wide:
            return self.add_variable_from_reference(variable, name, initializer)
        # In 16 bits a running variance would underflow, or stop moving after a few hundred steps.
        dtype = variable.dtype if is_wide else "float32"
        return self.add_variable(variable.shape if rank else (), initializer, dtype, name=name)
