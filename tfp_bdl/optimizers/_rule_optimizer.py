"""The adapter from a `Rule` to a Keras optimizer: slots, compiled updates and replicas."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, replicas, steps_taken
from tfp_bdl._base import Tensor, configs, warn
from tfp_bdl._chain import group_into_bundles
from tfp_bdl._keras import FitCall, fitting, probes
from tfp_bdl._model import Watcher, derive_seed
from tfp_bdl._rules import Rule
from tfp_bdl.optimizers._update import Scalars, Update

# A gradient may be sparse. None stands for a variable that the loss does not touch.
Gradients: TypeAlias = Sequence[Tensor | None]
# None stands for all the variables that the optimizer was built with.
Variables: TypeAlias = Iterable[keras.Variable] | None


class RuleOptimizer(keras.optimizers.Optimizer):
    """An optimizer that updates each bundle of variables with `_chain.step`.

    A subclass sets `_rule` before it is built. Each field of the rule's state is a slot.
    """

    _rule: Rule[Any] = Rule()

    @property
    def variables(self) -> list[keras.Variable]:
        # On JAX this is all that `fit` asks of an optimizer before it donates the model's buffers.
        join_fit(probes.running_fit())
        return super().variables

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        fitting.start_alike(variables)
        super().build(variables)
        self._compile = functools.cache(Update.compile)
        with compiling.outside_trace():  # `apply` may call `build` inside a traced step.
            first = self._rule.init(ops.zeros([1], "float64"))
            self._state_type = type(first)
            self._slots = [self._add_slots(variable, first) for variable in variables]

    @compiling.without_autograph
    def apply(self, grads: Gradients, trainable_variables: Variables = None) -> None:
        join_fit(fitting.fit_of_step(), is_reading=True)
        with compiling.waiting_for(grads):
            super().apply(self._weighted(grads), trainable_variables)

    @compiling.without_autograph
    def update_step(self, gradient: Any, variable: Any, learning_rate: Tensor) -> None:
        """Updates a bundle. `gradient` maps each variable's position to its gradient."""
        if not isinstance(gradient, dict):
            gradient = {self._get_variable_index(variable): gradient}
        positions = tuple(sorted(gradient))
        with_slots = [[self._trainable_variables[i], *self._slots[i]] for i in positions]
        columns = [
            [replicas.copy_beside(variable, each) for each in column]
            for column in zip(*with_slots, strict=True)
        ]
        # Converting a sparse gradient sums its repeated rows, and lets noise reach every row.
        gradients = [ops.convert(gradient[position]) for position in positions]
        specs = tuple(compiling.spec(each.shape, each.dtype) for each in columns[-1])
        update = Update(self._rule, self._state_type, specs, replicas.device_of(variable))
        scalars = Scalars(ops.convert(self.iterations), ops.convert(learning_rate))
        update, scalars = self._complete(update, scalars, positions)
        if compiling.is_in_xla() or not compiling.has_xla():
            update.assign(columns, gradients, scalars)
        else:
            self._compile(update)(columns, gradients, scalars)

    def __repr__(self) -> str:
        return configs.describe(self)

    def _backend_update_step(
        self, grads: Gradients, trainable_variables: Sequence[Any], learning_rate: Tensor
    ) -> None:
        """Passes Keras each bundle as if it were its first variable, with a dict of gradients.

        Keras sums the gradients over the replicas, and calls `update_step` on each device.
        """
        positions = map(self._get_variable_index, trainable_variables)
        gradients = dict(zip(positions, grads, strict=True))
        by_device = collections.defaultdict(list)
        for position in sorted(gradients):
            by_device[replicas.device_of(self._trainable_variables[position])].append(position)
        bundles = [
            [own[i] for i in bundle]
            for own in by_device.values()
            for bundle in group_into_bundles([self._trainable_variables[i] for i in own])
        ]
        super()._backend_update_step(
            [{position: gradients[position] for position in bundle} for bundle in bundles],
            [self._trainable_variables[bundle[0]] for bundle in bundles],
            learning_rate,
        )

    def _complete(
        self, update: Update, scalars: Scalars, positions: tuple[int, ...]
    ) -> tuple[Update, Scalars]:
        """Adds what a subclass needs to update the variables at these positions."""
        return update, scalars

    def _weighted(self, grads: Gradients) -> Gradients:
        """This replica's part of the gradient of the whole batch's mean loss.

        Keras averages the replicas' means, which is wrong where a batch does not split evenly. Only
        Keras's own `train_step` shows the batch; in any other the gradients are left as they are.
        """
        inputs = fitting.training_batch() if replicas.count() > 1 else None
        # A TPU runs one program, on equal shares, for all replicas.
        if inputs is None or compiling.is_in_xla():
            return grads
        size = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
        weight = size * replicas.count() / replicas.all_sum(size)
        return [None if g is None else compiling.scale_gradient(g, weight) for g in grads]

    def _has_slots(self, variable: keras.Variable) -> bool:
        return True

    def _add_slots(self, variable: keras.Variable, first: Any) -> list[keras.Variable]:
        """A slot for each field of `first`, which is the rule's first state for a single weight."""
        if not self._has_slots(variable):
            return []
        slots = []
        for name, field in first._asdict().items():
            value = np.asarray(field).item()
            initializer = keras.initializers.Constant(value) if value else "zeros"
            if ops.dtype_of(variable) in ("float32", "float64"):
                slots.append(self.add_variable_from_reference(variable, name, initializer))
            else:  # In 16 bits a running variance would underflow, or soon stop changing.
                slots.append(self.add_variable(variable.shape, initializer, "float32", name=name))
        return slots


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer itself, also inside the wrapper that `mixed_float16` puts around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def join_fit(fit: FitCall | None, *, is_reading: bool = False) -> None:
    """Prepares a `fit` that has one of our optimizers or callbacks. It acts once in each `fit`.

    It protects the weights from an interruption. For a sampler it also checks `num_data`, and
    reshuffles the arrays in each epoch. `is_reading` is passed to `Watcher.check_num_data`.
    """
    if fit is None or (watcher := Watcher.of(fit)) is None or not watcher.is_first(join_fit):
        return
    optimizer = unwrapped(fit.model.optimizer)
    if (num_data := getattr(optimizer, "num_data", None)) is None:
        return
    # A step that is already traced does not call its optimizer, so a later `fit` would be missed.
    # But every epoch calls `reset_metrics`.
    vars(fit.model).setdefault("reset_metrics", functools.partial(_reset_metrics, fit.model))
    watcher.check_num_data(num_data, is_reading=is_reading)
    if fit.has_arrays and (fit.num_batches or 0) > 1:
        _reshuffle_each_epoch(fit, optimizer)


def _reshuffle_each_epoch(fit: FitCall, sampler: Any) -> None:
    """The same order in every epoch would shift the posterior's mean.

    Each order is a function of the seed and the step, so a resumed run has the same orders.
    """
    if fit.shuffle and fit.shuffle != "batch":
        fitting.reshuffle(fit, lambda: derive_seed(sampler.seed, steps_taken(sampler)))
    else:
        warn(
            f"With `shuffle={fit.shuffle!r}` every epoch has the same batches of the arrays, which "
            "biases a sampler. Leave `shuffle` out."
        )


def _reset_metrics(model: keras.Model) -> None:
    join_fit(probes.running_fit())
    type(model).reset_metrics(model)
