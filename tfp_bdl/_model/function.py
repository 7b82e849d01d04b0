"""A model as a function of its weights, in inference and in training."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, ops, replicas
from tfp_bdl._base import Nest, Tensor, warn
from tfp_bdl._data import Rows, arrays
from tfp_bdl._graph import graphs, programs
from tfp_bdl._keras import (
    Applied,
    apply,
    captured_weights_error,
    fitting,
    keras_internals,
    masks,
    positions_read,
)
from tfp_bdl._model import preprocessing, random_layers
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl._model.heads import head_names, per_head
from tfp_bdl._model.random_layers import DropoutScope, HeldDropout
from tfp_bdl._model.rows import treats_rows_alone
from tfp_bdl.likelihoods import Likelihoods, of_probabilities

ADDED_LOSS = (
    "The model has an activity regularizer, or calls `add_loss`. A sampler counts that term once "
    "for each example, as a part of the likelihood, so the draws are not of the posterior that the "
    "likelihood and the prior define. Remove it, unless that is what you mean."
)
_SEED_STATE = "seed_generator_state"  # Keras's name for the variable.

_Made = TypeVar("_Made")


class Outputs(NamedTuple):
    """One forward pass: for each head, its values and its padding mask, which may be None."""

    values: list[Any]
    masks: list[Any]


class _Tracing(NamedTuple):
    """How two traces for the same inputs can differ."""

    xla: bool
    key_size: int = 2
    by_example: bool = False


class ModelFunction:
    """Runs a model, as it is now, in inference mode on given weights.

    It neither changes the model nor follows later edits of it, and threads may share it. It is
    traced once for all weights, keys and batch sizes.

    Args:
        model: A built model.
        dropout: Which of its dropout is to act where it does in training. The rest acts only where
            it is called with `training=True`. The key determines the masks.
        linearized: The positions of the weights in which to linearise it. A deviation for each
            then follows `model.weights` among the arguments.
        use_cudnn: Whether recurrent layers may take cuDNN. In a linearised model they never do.

    Attributes:
        model: A shallow copy, to be called or looked at. `blueprint` is what saves it.
        has_preprocessor: Whether it is a keras-hub task with a preprocessor.
        structure: The nest in which the model returns its outputs; known after the first call.
        is_probability: Per head, whether it ends in a softmax or sigmoid; likewise.
        masks_lost_in: Per head, where its padding mask was lost, or None; likewise.
        has_noise: Whether it draws noise of its own in inference; likewise.
        has_unseeded_noise: Whether some of that does not follow from the key; likewise.
        meaning_of_nan: What a layer reports by giving NaN, since compiled code cannot raise.
        options: The keyword arguments, as JSON.
        slots: For each weight that it takes, a variable of that shape and dtype.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        dropout: DropoutScope = False,
        linearized: Sequence[int] = (),
        use_cudnn: bool = True,
    ) -> None:
        preprocessing.build_preprocessor(model)
        self.model, self.blueprint = keras_internals.shallow_copy(model), Blueprint.of(model)
        if linearized or not use_cudnn:
            _turn_off_cudnn(self.model)
        self.dropout, self.linearized = dropout, tuple(linearized)
        self.options: dict[str, Any] = {"dropout": dropout}
        if linearized:
            self.options["linearized"] = list(linearized)
        self.is_eager = fitting.must_run_eagerly(model) and not linearized
        self.has_preprocessor = preprocessing.has_preprocessor(model)
        self.uses_xla = bool(getattr(model, "jit_compile", False))
        self.variables = list(model.weights)
        self.slots = [*self.variables, *(self.variables[i] for i in linearized)]
        self.structure: Nest = None
        self.is_probability: list[bool] = []
        self.masks_lost_in: list[str | None] = []
        self.has_noise = self.has_unseeded_noise = self._reads_its_batch = False
        self._running, inner = random_layers.with_held_dropout(self.model, dropout)
        self._random = [*random_layers.find_random_layers(self._running), *inner]
        meanings = (each.meaning_of_nan for each in self._random)
        self.meaning_of_nan = next(filter(None, meanings), None)
        self._dropouts = [each for each in self._random if isinstance(each, HeldDropout)]
        if not dropout:  # Stored keys then count only the variational layers, so those go first.
            self._random.sort(key=self._dropouts.__contains__)
        # For each dropout layer, which of its calls act in inference; None until the first pass.
        self._forced: list[list[bool]] | None = None if dropout else [[] for _ in self._dropouts]
        weights = set(map(id, self.variables))
        self._generators = [v for v in self._running.variables if id(v) not in weights]
        self._traces: dict[_Tracing, list[tuple[Nest, graphs.Program]]] = {}
        self._kept: dict[Hashable, Any] = {}
        self._tracing = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.blueprint.portable(), self.dropout, self.linearized)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It is immutable.

    def __call__(
        self, weights: Mapping[int, Tensor], x: Nest, key: Tensor, *, shares_noise: bool = True
    ) -> Outputs:
        """One eager pass. `weights` are by position in `model.weights`, and `x` holds tensors.

        `key`, a `uint32[2]`, determines what the model's random layers draw. If it has two more
        words, those determine the model's own noise. With `shares_noise` every example gets the
        same noise, so that its outputs do not depend on its place in the batch.
        """
        values = [weights[i] for i in sorted(weights)]
        with autodiff.recording_reads() as reads:
            if not (shares_noise and self._can_share_noise):
                outputs = self.forward(values, x, key)
            if shares_noise and self._can_share_noise:  # The first pass may have just shown that.
                outputs = self._forward_by_example(values, x, key)
        self.refuse_live(reads(), weights)
        return outputs

    def program_for(self, x: Nest, *, xla: bool | None = None) -> graphs.Program:
        """The trace of `forward(weights, x, key)`, for inputs or specs like `x`."""
        return self._program(x, _Tracing(self._suits_xla if xla is None else xla))

    def program_to_run(
        self, x: Nest, key_size: int, *, shares_noise: bool = True, xla: bool | None = None
    ) -> graphs.Program:
        """As `program_for`, but of `__call__`, which differs only for a model with noise."""
        xla = self._suits_xla if xla is None else xla
        self.program_for(x, xla=xla)
        return self._program(x, _Tracing(xla, key_size, shares_noise and self._can_share_noise))

    def pass_to_run(self) -> Callable[..., Outputs]:
        """The function that `program_to_run` has traced."""
        return self._forward_by_example if self._can_share_noise else self.forward

    def as_arguments(self, own: dict[int, Any], shared: Mapping[int, Any]) -> dict[int, Any]:
        """A draw's own weights, by slot. A linearised function takes them as deviations."""
        deviations = [own[i] - shared[i] for i in self.linearized]
        others = {i: value for i, value in own.items() if i not in self.linearized}
        return others | dict(enumerate(deviations, len(self.variables)))

    def kept(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """Caches the result of `make` under `key`."""
        with self._tracing:
            if key not in self._kept:
                self._kept[key] = make()
            return self._kept[key]

    def refuse_live(self, read: Sequence[Any], weights: Mapping[int, Any]) -> None:
        """Refuses a captured variable among `read`, unless it has the value in `weights`."""
        live = positions_read(self.variables, read)
        stale = [i for i in live if np.any(self.variables[i].numpy() != np.asarray(weights[i]))]
        if stale:
            raise captured_weights_error([self.variables[i] for i in stale])

    def strategy(self) -> Any:
        """The distribution strategy that spreads batches over devices, if there is one."""
        return replicas.strategy_for(self.model)

    @property
    def compiles_each_size(self) -> bool:
        """Whether a batch of a new size is compiled anew, as on JAX and under XLA."""
        return not self.is_eager and (self.uses_xla or compiling.is_in_xla())

    @property
    def takes_padding(self) -> bool:
        """Whether rows added to a batch change no other's outputs; known after the first call."""
        is_plain = not (self.is_eager or self.has_noise or self._reads_its_batch)
        return is_plain and self._treats_rows_alone

    @functools.cached_property
    def _treats_rows_alone(self) -> bool:
        return treats_rows_alone(self.model)

    @functools.cached_property
    def tables(self) -> list[Any]:
        """The lookup tables, and resources like them, that the layers hold."""
        layers = keras_internals.all_layers(self.model)
        held = keras.tree.flatten([list(vars(layer).values()) for layer in layers])
        return graphs.tables_in(v for v in held if not isinstance(v, keras.Layer))

    @compiling.skip_autograph
    def forward(self, weights: Sequence[Tensor], x: Nest, key: Tensor) -> Outputs:
        """The forward pass, for a caller that traces it and checks for captured variables."""
        weights, deviations = list(weights[: len(self.variables)]), weights[len(self.variables) :]
        if self._forced is None:
            self._forced = self._dropout_in_training(weights, x, key)
        run = functools.partial(self._heads_and_masks, x, key, self._forced)
        if deviations:
            moves = dict(zip(self.linearized, deviations, strict=True))
            heads, found = graphs.linearized(run, weights, moves)
        else:
            heads, found = run(weights)
        return Outputs([ops.cast(h, "float32") if _is_half(h) else h for h in heads], found)

    @property
    def _suits_xla(self) -> bool:
        return self.uses_xla and not self.strategy()

    @property
    def _can_share_noise(self) -> bool:
        return self.has_noise and not self.has_unseeded_noise and not self._reads_its_batch

    @compiling.skip_autograph
    def _forward_by_example(self, weights: Sequence[Tensor], x: Nest, key: Tensor) -> Outputs:
        return _by_example(lambda example: self.forward(weights, example, key), x)

    @compiling.skip_autograph
    def _heads_and_masks(
        self, x: Nest, key: Tensor, forced: list[list[bool]], weights: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        layers = keras_internals.all_layers(self.model)
        if stateful := [each.name for each in layers if getattr(each, "stateful", None) is True]:
            raise ValueError(
                f"The layers {stateful} carry their state from one batch to the next, so a draw "
                "would not be one function. Make them with `stateful=False`."
            )
        call = self._call(weights, x, key, forced, training=False)
        if self.dropout and not any(any(layer.calls.acted) for layer in self._dropouts):
            raise ValueError(
                "Every draw would be the same, because none of the model's Dropout layers both "
                "acts in training and is called in inference. Call them whatever `training` is, "
                "and not inside a part that is called with `training=False`."
            )
        self._note_changes([variable for variable, _ in call.updates])
        heads = keras.tree.flatten(call.outputs)
        self.structure = keras.tree.map_structure(lambda _: 0, call.outputs)
        self._note_squashed(map(keras_internals.is_probability, heads))
        self.masks_lost_in = list(map(masks.lost_in, heads))
        return heads, [keras_internals.mask_of(head) for head in heads]

    def _note_squashed(self, seen: Iterable[bool]) -> None:
        """A softmax does not show in every trace, so one sighting is enough."""
        self.is_probability = list(map(any, itertools.zip_longest(seen, self.is_probability)))

    def _note_changes(self, assigned: list[keras.Variable]) -> None:
        """Learns, from the variables that a pass assigned, whether the model is random."""
        known = set(map(id, [*self.variables, *self._generators]))
        seeds = [each for each in assigned if each.name == _SEED_STATE]
        if outside := [each.path for each in seeds if id(each) not in known]:
            raise ValueError(
                f"The model draws noise from {outside}, which is no part of it, so a draw cannot "
                "set that noise. Keep a `SeedGenerator` as an attribute of the layer that uses it."
            )
        self.has_noise |= any(id(each) not in self._idle_generators for each in seeds)
        weights = set(map(id, self.variables))
        if changed := [each.path for each in assigned if id(each) in weights]:
            self._reads_its_batch = True
            warn(
                f"The model changes {changed} even in inference, as BatchNorm does where it is "
                "called with `training=True`. So an example's outputs depend on its batch, as in "
                "`model.predict`. Every batch starts from the draw's own weights."
            )

    @functools.cached_property
    def _idle_generators(self) -> set[int]:
        """A recurrent layer draws its dropout masks also where it does not use them."""
        layers = keras_internals.all_layers(self._running)
        cells = [each for each in layers if hasattr(each, "get_recurrent_dropout_mask")]
        return {id(variable) for cell in cells for variable in cell.non_trainable_variables}

    def _call(
        self,
        weights: Sequence[Tensor],
        x: Nest,
        key: Tensor,
        forced: list[list[bool]],
        *,
        training: bool,
    ) -> Applied:
        """A pass in training is only a rehearsal, to see where dropout acts."""
        for layer, calls in zip(self._dropouts, forced, strict=True):
            layer.calls.start(calls, is_rehearsal=training)
        key, of_noise = (key, key) if key.shape[0] == 2 else (key[:2], key[2:])
        variables = [*self.variables, *self._generators]
        values = [*weights, *random_layers.seeds_for(self._generators, of_noise)]
        unseeded = random_layers.KeyedGenerator(of_noise)
        with random_layers.holding(self._random, key), keras_internals.seeding_with(unseeded):
            forward = forward_pass(x, training=training)
            call = apply(self._running, variables, values, forward, watched=())
        self.has_noise |= unseeded.count > 0 and not training
        return call

    def _dropout_in_training(
        self, weights: Sequence[Tensor], x: Nest, key: Tensor
    ) -> list[list[bool]]:
        """For each dropout layer, in which of its calls it acts."""

        @compiling.skip_autograph
        def train() -> None:
            self._call(weights, x, key, [[] for _ in self._dropouts], training=True)

        try:
            if self.is_eager and ops.has_value(key):
                train()
            else:
                compiling.dry_run(train)
        except Exception as error:  # The user's code may need more in training than it gets here.
            warn(f"All Dropout layers act, since the model did not run in training mode: {error}")
            return [[True] for _ in self._dropouts]
        return [layer.calls.acted for layer in self._dropouts]

    def _program(self, x: Nest, how: _Tracing) -> graphs.Program:
        specs = compiling.batch_specs(x)
        return self.kept((compiling.key_of_specs(specs), how), lambda: self._traced_for(specs, how))

    def _traced_for(self, specs: Nest, how: _Tracing) -> graphs.Program:
        traces, exact = self._traces.setdefault(how, []), specs
        for traced_specs, program in traces:
            widened = compiling.covering_specs(traced_specs, specs)
            if widened == traced_specs:
                return program
            specs = specs if widened is None else widened  # Lengths vary: trace once for all.
        weights = [compiling.spec(variable.shape, variable.dtype) for variable in self.slots]

        def trace(specs: Nest) -> graphs.Program:
            arguments = weights, specs, compiling.spec([how.key_size], "uint32")
            forward = self._forward_by_example if how.by_example else self.forward
            with replicas.locally():  # A layout over several processes would make them all wait.
                program = graphs.Program(
                    forward, arguments, xla=how.xla, autograph=True, tables=self.tables
                )
            self._note_squashed(map(programs.is_probability, program.outputs.values))
            if program.has_unseeded_noise:
                self.has_noise = self.has_unseeded_noise = True
            return program

        try:
            traces.append((specs, trace(specs)))
        except (TypeError, ValueError):
            if specs == exact:
                raise
            # The model needs to know the lengths.
            traces.append((exact, trace(exact)))
        return traces[-1][1]


@compiling.skip_autograph
def forward_pass(x: Nest, *, training: bool, use_cudnn: bool = True) -> Callable[[Any], Nest]:
    """The `call` for `apply` that runs a model as `predict` does, after any preprocessor.

    The outputs carry the padding masks that Keras would have dropped on the way. cuDNN's LSTM and
    GRU have no second derivative and cannot be vectorised, so a caller may turn them off.
    """

    def call(copy: keras.Layer) -> Nest:
        masks.follow(copy)
        if not use_cudnn:
            _turn_off_cudnn(copy)
        inputs = preprocessing.batch_for(copy, Rows(x), training=training).x
        return copy(inputs, training=training)

    return call


@compiling.skip_autograph
def training_pass(
    model: keras.Layer, values: Sequence[Tensor], x: Nest
) -> tuple[Nest, list[Tensor], list[Tensor]]:
    """The outputs, `model.losses`, and the next `values`, which are those of `model.variables`."""
    preprocessing.build_preprocessor(model)
    forward = forward_pass(x, training=True)
    result = apply(model, model.variables, values, lambda copy: (forward(copy), copy.losses))
    if result.added_losses:
        warn(ADDED_LOSS)
    outputs, losses = result.outputs
    return outputs, losses, result.state


def for_last_activations(likelihood: Likelihoods, function: ModelFunction, x: Nest) -> Likelihoods:
    """A classifier's likelihood takes probabilities where the model ends in a softmax or sigmoid.

    `x` is a batch of inputs, after any preprocessor.
    """
    flat, x = keras.tree.flatten(likelihood), arrays.as_tensors(x)
    if all(of_probabilities(each) is each for each in flat):
        return likelihood
    if function.is_eager:
        weights = dict(enumerate(ops.convert(each.numpy()) for each in function.variables))
        function(weights, x, ops.namespace().zeros([2], "uint32"), shares_noise=False)
    else:
        function.program_for(x)
    if not keras.tree.is_nested(likelihood) and len(set(function.is_probability)) > 1:
        flat = flat * len(function.is_probability)
        likelihood = keras.tree.pack_sequence_as(function.structure, flat)
    positions = keras.tree.pack_sequence_as(likelihood, list(range(len(flat))))
    of_heads = per_head(positions, head_names(function.model, function.structure))
    squashed = set(itertools.compress(of_heads, function.is_probability))
    found = [of_probabilities(each) if i in squashed else each for i, each in enumerate(flat)]
    return keras.tree.pack_sequence_as(likelihood, found) if squashed else likelihood


def cudnn_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layers that would use cuDNN on a GPU, if their settings suit it."""
    kinds = keras.layers.LSTM, keras.layers.GRU
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, kinds) and layer.use_cudnn]


def batch_norm_layers(model: keras.Layer) -> list[keras.Layer]:
    """Those whose statistics move in training. A frozen one keeps its statistics."""
    found, kind = keras_internals.all_layers(model), keras.layers.BatchNormalization
    return [each for each in found if isinstance(each, kind) and each.trainable]


def _turn_off_cudnn(copy: keras.Layer) -> None:
    for layer in cudnn_layers(copy):
        vars(layer)["use_cudnn"] = False


def _by_example(run: Callable[[Nest], Nest], x: Nest) -> Nest:
    """As `run(x)`, but each example is a batch of its own, and so gets the same noise."""
    layout: list[Nest] = []

    def of_one(parts: list[Tensor]) -> list[Tensor]:
        layout[:] = [run(_refilled(x, parts))]
        return [ops.squeeze(each, 0) for each in arrays.leaves(layout[0])]

    parts = arrays.leaves(x)
    if all(map(ops.has_value, parts)):  # The model may not be traceable.
        rows = [of_one([part[i : i + 1] for part in parts]) for i in range(len(parts[0]))]
        found = list(map(ops.stack, zip(*rows, strict=True)))
    else:
        found = compiling.map_examples(of_one, parts)
    return _refilled(layout[0], found)


def _refilled(nest: Nest, leaves: Sequence[Tensor]) -> Nest:
    remaining = iter(leaves)
    return keras.tree.map_structure(lambda old: None if old is None else next(remaining), nest)


def _unpickled(
    blueprint: Blueprint, dropout: DropoutScope, linearized: Sequence[int]
) -> ModelFunction:
    return ModelFunction(blueprint.unpickle(), dropout=dropout, linearized=linearized)


def _is_half(tensor: Tensor) -> bool:
    return ops.dtype_of(tensor) in ("float16", "bfloat16")
