"""The draws of one network, as a layer that holds their weights."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, ops
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl._graph import graphs
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import Blueprint, ModelFunction, variables_among
from tfp_bdl._posterior.cutting import CutGraph
from tfp_bdl._posterior.running import Stack

# MERGED size:
# Refusing a served model that would not fit.


def refuse_beyond_memory(needed: int) -> None:
    """Building the model holds its weights three times over."""
    if needed > (most := checks.total_memory() / 4):
        raise MemoryError(
            f"As one model, these draws take {needed / 1e9:.1f} GB, more than a quarter of the "
            f"memory. Thin them: `posterior[::{math.ceil(needed / most)}].as_model()`."
        )


# MERGED network


_MOST_AT_ONCE = 2**15  # Numbers for an example, of all draws. Past it they run one after another.


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedDraws(keras.Layer):
    """Gives each head's outputs, `[draws, examples, ...]`.

    Its weights are the keys, and then the network's; those in `own` have a leading axis of draws.
    `positions` are the draws' places in the posterior, which set the model's own noise.
    """

    def __init__(
        self,
        function: ModelFunction,
        own: Sequence[int],
        num_draws: int,
        positions: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False, "trainable": False})
        self.function, self._own, self._num_draws = function, tuple(own), num_draws
        self.positions = np.array(range(num_draws) if positions is None else positions)
        self._add("keys", (num_draws, 2), compiling.WORDS)
        for i, variable in enumerate(function.slots):
            leading = [num_draws] if i in self._own else []
            self._add(f"weight_{i}", (*leading, *variable.shape), variable.dtype)
        self._resources = autodiff.holder_of(function.tables)
        self._noise = _NoiseCache()
        self._renew_noise_after(self.weights[-1])
        self.built = True

    def hold(self, stack: Stack) -> None:
        keys, *weights = self.weights
        keys.assign(ops.cast(stack.keys, keys.dtype))
        for i, value in (stack.shared | stack.own).items():
            weights[i].assign(np.array(value))  # A copy, since `predict` on JAX uses up its own.

    def call(self, inputs: Nest) -> list[Tensor]:
        return self._prepared(inputs, key_size=2)[0](self._stack())

    def under_noises(self, inputs: Nest, keys: np.ndarray) -> list[Tensor]:
        """`[noises, draws, examples, ...]`, for `keys[noises, draws, 2]` of the model's noise."""
        (run, program), stack = self._prepared(inputs, key_size=4), self._stack()
        heads = program.outputs.values
        like = [compiling.spec([self._num_draws, *each.shape], each.dtype) for each in heads]
        return autodiff.one_after_another(
            lambda own: run(stack.with_noise(own)),
            ops.on_device(keys.astype(compiling.WORDS)),
            len(keys),
            like,
        )

    def _prepared(
        self, inputs: Nest, key_size: int
    ) -> tuple[Callable[[Stack], list[Tensor]], graphs.Program]:
        """What runs a stack on these inputs, whose shared features it has already."""
        with compiling.outside_trace():
            program = self.function.program_to_run(inputs, key_size, xla=False)
            self._refuse_live(program)
            fixes_noise = autodiff.KEEPS_NOISE and key_size == 2
            stages = CutGraph(
                program, self._own, fixes_noise=fixes_noise, substitutes=autodiff.SUBSTITUTES
            )
            is_cut = not program.has_custom_gradient
            fixed = self._fixed_noise(program, stages) if is_cut else []
        shared, noise = self._stack().shared, [ops.convert(each) for each in fixed]
        features = stages.features(shared, inputs) if is_cut else []

        @compiling.as_written
        def one(draw: Nest) -> list[Tensor]:
            weights, key, noise = shared | draw[0], draw[1], draw[2]
            if is_cut:
                return stages.rest(weights, inputs, key, features, noise).values
            whole = compiling.jit(self.function.pass_to_run(), autograph=True)
            return whole([weights[i] for i in sorted(weights)], inputs, key).values

        def run(stack: Stack) -> list[Tensor]:
            width, draws = stages.dense_width(), (stack.own, stack.keys, noise)
            if is_cut and width and width * self._num_draws <= _MOST_AT_ONCE:
                return compiling.vectorize_draws(one, draws)
            return autodiff.one_after_another(one, draws, self._num_draws, program.outputs.values)

        return run, program

    def get_config(self) -> dict[str, Any]:
        model = self.function.blueprint
        if model.problem:
            raise TypeError(
                f"The posterior's model can be exported, but not saved. {model.problem}"
            )
        # As text, so that Keras takes no part of it for an object of the outer model.
        network = json.dumps(
            {name: getattr(model, name) for name in ("variables", "config", "state", "execution")}
        )
        own: dict[str, Any] = {"own": list(self._own), "num_draws": self._num_draws}
        own["positions"] = self.positions.tolist()
        return {"name": self.name, "network": network, "options": self.function.options, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = dict(config)
        with keras_internals.loading_apart():
            model = Blueprint(**json.loads(config.pop("network"))).build(safe_mode=True)
        return cls(ModelFunction(model, **config.pop("options")), **config)

    def _add(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        self.add_weight(
            name=name,
            shape=shape,
            dtype=dtype,
            initializer="zeros",
            trainable=False,
            autocast=False,
        )

    def _renew_noise_after(self, last: keras.Variable) -> None:
        """An outer model's `set_weights` tells no layer, but it assigns the weights in order."""

        def assign(value: Any) -> Any:
            result = type(last).assign(last, value)
            for stages, variables in self._noise.entries.values():
                for variable, noise in zip(variables, self._draw_noise(stages), strict=True):
                    variable.assign(noise)
            return result

        vars(last)["assign"] = assign

    def _stack(self) -> Stack:
        keys, *weights = (ops.convert(variable) for variable in self.weights)
        shared = {i: value for i, value in enumerate(weights) if i not in self._own}
        return Stack(shared, {i: weights[i] for i in self._own}, ops.cast(keys, "uint32"))

    def _refuse_live(self, program: graphs.Program) -> None:
        if variables_among(self.function.variables, program.variables):
            values = {i: variable.numpy() for i, variable in enumerate(self.weights[1:])}
            self.function.refuse_live(program.variables, values)

    def _fixed_noise(self, program: graphs.Program, stages: CutGraph) -> list[Any]:
        """Mean-field weights and dropout masks. They follow from the keys, so are not saved."""
        if stages.noise_tensors and program not in self._noise.entries:
            size = sum(math.prod(t.shape) * t.dtype.size for t in stages.noise_tensors)
            refuse_beyond_memory(size * self._num_draws)
            variables = list(map(autodiff.served_variable, self._draw_noise(stages)))
            self._noise.entries[program] = stages, variables
        return self._noise.entries[program][1] if stages.noise_tensors else []

    def _draw_noise(self, stages: CutGraph) -> list[Tensor]:
        stack, draw = self._stack(), compiling.jit(stages.noise)
        each = [draw(stack.weights_of(index), key) for index, key in enumerate(stack.keys)]
        return [ops.stack(parts) for parts in zip(*each, strict=True)]


class _NoiseCache:
    """Keras and TensorFlow would track a dict of the layer's own."""

    def __init__(self) -> None:
        self.entries: dict[graphs.Program, tuple[CutGraph, list[Any]]] = {}
