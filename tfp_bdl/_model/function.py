"""A model as a function of its weights."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import keras
import numpy as np

from tfp_bdl._backend import (
    autodiff,
    compiling,
    graphs,
    keras_internals,
    linearizing,
    ops,
    programs,
    replicas,
)
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._base.warning import warn
from tfp_bdl._model import cudnn, mc_dropout, one_draw, substitution
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl._model.held_dropout import HeldDropout
from tfp_bdl._numerics import noise

# Keras's seed generators fold their number into the key from here on, clear of our own layers.
_FIRST_GENERATOR = 2**31

_Made = TypeVar("_Made")


class Outputs(NamedTuple):
    """One forward pass: for each head, its values and its padding mask, which may be None."""

    values: list[Any]
    masks: list[Any]


class ModelFunction:
    """Runs a model, as it is now, in inference mode on given weights.

    It neither changes the model nor follows later edits of it, and threads may share it. It is
    traced once for all weights, keys and batch sizes. `many_draws.Runner` runs the trace.

    Args:
        model: A built model.
        dropout: Which of its dropout is to act where it does in training. The rest acts only where
            it is called with `training=True`. The key determines the masks.
        linearized: The positions of the weights in which to linearise it. A deviation for each
            then follows `model.weights` among the arguments.
        use_cudnn: Whether recurrent layers may take cuDNN. In a linearised model they never do.

    Attributes:
        model: A shallow copy, to be called or looked at. `blueprint` is what saves it.
        structure: The nest in which the model returns its outputs; known after the first call.
        is_squashed: Per head, whether it ends in a softmax or sigmoid; likewise.
        options: The keyword arguments, as JSON.
        slots: For each weight that it takes, a variable of that shape and dtype.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        dropout: mc_dropout.Scope = False,
        linearized: Sequence[int] = (),
        use_cudnn: bool = True,
    ) -> None:
        self.model, self.blueprint = keras_internals.shallow_copy(model), Blueprint.of(model)
        if linearized or not use_cudnn:
            cudnn.turn_off(self.model)
        self.dropout, self.linearized = dropout, tuple(linearized)
        self.options = {"dropout": dropout} | (
            {"linearized": list(linearized)} if linearized else {}
        )
        self.is_eager = compiling.must_run_eagerly(model) and not linearized
        self.uses_xla = bool(getattr(model, "jit_compile", False))
        self.variables = list(model.weights)
        self.slots = [*self.variables, *(self.variables[i] for i in linearized)]
        self.structure: Nest = None
        self.is_squashed: list[bool] = []
        self._running, inner = mc_dropout.substituted(self.model, dropout)
        self._random = [*one_draw.random_layers(self._running), *inner]
        self._dropouts = [each for each in self._random if isinstance(each, HeldDropout)]
        if not dropout:  # Stored keys count only the variational layers then.
            self._random.sort(key=self._dropouts.__contains__)
        self._forced: list[list[bool]] | None = None if dropout else [[] for _ in self._dropouts]
        weights = set(map(id, self.variables))
        self._generators = [v for v in self._running.variables if id(v) not in weights]
        self._traces: dict[bool, list[tuple[Nest, graphs.Program]]] = {False: [], True: []}
        self._kept: dict[Hashable, Any] = {}
        self._tracing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blueprint.portable(), self.dropout, self.linearized)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes.

    def __call__(self, weights: Mapping[int, Tensor], x: Nest, key: Tensor) -> Outputs:
        """One eager pass. `weights` are by position in `model.weights`, and `x` holds tensors.

        `key`, a `uint32[2]`, determines what the model's random layers draw.
        """
        with autodiff.noting_reads() as reads:
            outputs = self.forward([weights[i] for i in sorted(weights)], x, key)
        self.refuse_live(reads(), weights)
        return outputs

    def program_for(self, x: Nest, *, xla: bool | None = None) -> graphs.Program:
        """The trace of `(weights, x, key)`, for inputs or specs like `x`."""
        xla = self.uses_xla and not self.strategy() if xla is None else xla
        specs = compiling.batch_specs(x)
        return self.kept((compiling.key_of(specs), xla), lambda: self._traced_for(specs, xla))

    def as_arguments(self, own: dict[int, Any], shared: Mapping[int, Any]) -> dict[int, Any]:
        """A draw's own weights, by slot. A linearised function takes them as deviations."""
        deviations = [own[i] - shared[i] for i in self.linearized]
        others = {i: value for i, value in own.items() if i not in self.linearized}
        return others | dict(enumerate(deviations, len(self.variables)))

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gave the first time that it was asked for under this key."""
        with self._tracing:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def refuse_live(self, read: Sequence[Any], weights: Mapping[int, Any]) -> None:
        """A variable that the model reads for itself does no harm while it has the draws' value."""
        live = substitution.among(self.variables, read) if read else []
        if stale := [
            i for i in live if np.any(self.variables[i].numpy() != np.asarray(weights[i]))
        ]:
            raise substitution.live_weights_error([self.variables[i] for i in stale])

    def strategy(self) -> Any:
        """What spreads batches over devices, if anything does."""
        return replicas.strategy_for(self.model)

    @functools.cached_property
    def tables(self) -> list[Any]:
        """The lookup tables, and resources like them, that the layers hold."""
        layers = keras_internals.all_layers(self.model)
        held = keras.tree.flatten([list(vars(layer).values()) for layer in layers])
        return graphs.tables_in(v for v in held if not isinstance(v, keras.Layer))

    def forward(self, weights: Sequence[Tensor], x: Nest, key: Tensor) -> Outputs:
        """The pass itself, for a caller that traces it and checks what it reads."""
        weights, deviations = list(weights[: len(self.variables)]), weights[len(self.variables) :]
        if self._forced is None:
            self._forced = self._dropout_in_training(weights, x, key)
        run = functools.partial(self._heads_and_masks, x, key, self._forced)
        if deviations:
            moves = dict(zip(self.linearized, deviations, strict=True))
            heads, masks = linearizing.linearized(run, weights, moves)
        else:
            heads, masks = run(weights)
        return Outputs([ops.cast(h, "float32") if _is_half(h) else h for h in heads], masks)

    def _heads_and_masks(
        self, x: Nest, key: Tensor, forced: list[list[bool]], weights: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        call = self._call(weights, x, key, forced, training=False)
        if self.dropout and not any(any(layer.calls.acted) for layer in self._dropouts):
            raise ValueError(
                "Every draw would be the same, because none of the model's Dropout layers both "
                "acts in training and is called in inference. Call them whatever `training` is, "
                "and not inside a part that is called with `training=False`."
            )
        if changed := [path for path in call.changed if path not in self._idle_generators]:
            warn(
                f"The model changes {changed} even in inference, so an example's outputs "
                "depend on its batch. A layer that is stateful, random, or called with "
                "`training=True` does that. Every batch starts from the same state."
            )
        outputs = call.outputs
        heads = keras.tree.flatten(outputs)
        self.structure = keras.tree.map_structure(lambda _: 0, outputs)
        self.is_squashed = list(map(keras_internals.is_squashed, heads))
        return heads, [keras_internals.mask_of(head) for head in heads]

    @functools.cached_property
    def _idle_generators(self) -> set[str]:
        """A recurrent layer draws its dropout masks also where it does not use them."""
        layers = keras_internals.all_layers(self._running)
        cells = [each for each in layers if hasattr(each, "get_recurrent_dropout_mask")]
        return {variable.path for cell in cells for variable in cell.non_trainable_variables}

    def _call(
        self,
        weights: Sequence[Tensor],
        x: Nest,
        key: Tensor,
        forced: list[list[bool]],
        *,
        training: bool,
    ) -> substitution.Call:
        for layer, calls in zip(self._dropouts, forced, strict=True):
            layer.calls.start(calls)
        seeds = [
            ops.cast(noise.fold_in(key, number) // 2, generator.dtype)
            for number, generator in enumerate(self._generators, _FIRST_GENERATOR)
        ]
        variables, values = [*self.variables, *self._generators], [*weights, *seeds]
        with one_draw.holding(self._random, key):
            return substitution.call_with(
                self._running, variables, values, x, training=training, may_read_live=True
            )

    def _dropout_in_training(
        self, weights: Sequence[Tensor], x: Nest, key: Tensor
    ) -> list[list[bool]]:
        """For each dropout layer, in which of its calls it acts."""

        def train() -> None:
            self._call(weights, x, key, [[] for _ in self._dropouts], training=True)

        try:
            train() if self.is_eager and ops.has_value(key) else compiling.rehearse(train)
        except Exception as error:  # It is the user's code, and may need more than inference does.
            warn(f"All Dropout layers act, since the model did not run in training mode: {error}")
            return [[True] for _ in self._dropouts]
        return [layer.calls.acted for layer in self._dropouts]

    def _traced_for(self, specs: Nest, xla: bool) -> graphs.Program:
        traces, exact = self._traces[xla], specs
        for traced_specs, program in traces:
            widened = compiling.widened(traced_specs, specs)
            if widened == traced_specs:
                return program
            specs = specs if widened is None else widened  # Lengths vary: trace once for all.
        weights = [compiling.spec(variable.shape, variable.dtype) for variable in self.slots]

        def trace(specs: Nest) -> graphs.Program:
            arguments = weights, specs, compiling.spec([2], "uint32")
            program = graphs.Program(
                self.forward, arguments, xla=xla, autograph=True, tables=self.tables
            )
            seen = map(programs.is_squashed, program.outputs.values)
            self.is_squashed = list(map(any, zip(self.is_squashed, seen, strict=True)))
            return program

        try:
            traces.append((specs, trace(specs)))
        except (TypeError, ValueError):
            if specs == exact:
                raise
            # The model needs to know the lengths.
            traces.append((exact, trace(exact)))
        return traces[-1][1]


def _unpickled(
    blueprint: Blueprint, dropout: mc_dropout.Scope, linearized: Sequence[int] = ()
) -> ModelFunction:
    return ModelFunction(blueprint.unpickle(), dropout=dropout, linearized=linearized)


def _is_half(tensor: Tensor) -> bool:
    return ops.dtype_of(tensor) in ("float16", "bfloat16")
