"""`Posterior.as_model`: the mixture of a posterior's draws as one Keras model."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, devices, ops
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl._data import Columns, Groups, arrays
from tfp_bdl._graph import graphs
from tfp_bdl._keras import keras_internals, positions_read
from tfp_bdl._model import (
    Blueprint,
    ModelFunction,
    common_keys,
    head_names,
    keys_of_mixture,
    per_head,
)
from tfp_bdl._posterior.noise import likelihood_of_means, split_uncertainty
from tfp_bdl._posterior.running import CutFunction, run_draws
from tfp_bdl._posterior.served_groups import served_with_groups
from tfp_bdl._posterior.served_inputs import (
    common_inputs,
    guessed_inputs,
    one_example,
    require_graph,
    specs_of,
)
from tfp_bdl._posterior.served_table import served_table
from tfp_bdl._store import DrawGroup, Draws, Stack
from tfp_bdl._tables import schema_of
from tfp_bdl.likelihoods import (
    Likelihood,
    Likelihoods,
    Mixture,
    are_compatible,
    cast_outputs,
    check_last_layer,
    distribution_at,
)

# A served model has one graph for all batch sizes, and is tuned for the small ones of a service.
_TYPICAL_BATCH_SIZE = 2
# A table's network is wide only in its features, and a loop would copy its kernel for each draw.
_MORE_FOR_TABLES = 5


class Decider(Protocol):
    """Adds calibrated answers to a served model's outputs. Keras must be able to save it.

    Attributes:
        groups: If there are any, the served model takes the pair of its inputs and their groups.
    """

    groups: Groups | None

    def __call__(
        self, head: int, mixture: Mixture, summaries: dict[str, Tensor], groups: Tensor | None
    ) -> dict[str, Tensor]:
        """`groups` has each example's position among them, or their number for an unknown one."""


def served_model(
    draws: Draws,
    shares: np.ndarray,
    likelihood: Likelihoods,
    level: float | None,
    decider: Decider | None = None,
) -> keras.Model:
    declared = common_inputs(draws)
    if declared is not None:
        for function in draws.functions:
            require_graph(function, specs_of(declared))
    inputs = guessed_inputs(draws) if declared is None else declared
    groups = draws.groups(None if inputs is None else specs_of(inputs))
    _refuse_beyond_memory(sum(group.num_bytes() for group in groups))
    networks = [ServedDraws.of(group, f"draws_{number}") for number, group in enumerate(groups)]
    weights = [float(shares[position]) for group in groups for position in group.draws]
    labels = arrays.only_labels(draws.columns)
    served = ServedPosterior(networks, weights, likelihood, level, labels, decider, name="mixture")
    schema = schema_of(draws.functions[0].model)
    if decider and decider.groups:
        return served_with_groups(served, inputs, decider.groups, schema)
    if schema:
        return served_table(schema, served)
    if declared is not None:
        kind = Labelled if draws.columns else keras.Model
        served = kind(inputs, served(inputs), name="posterior")
        served(inputs)  # Keras converts to ONNX only a model that has been called.
    elif inputs is not None:
        served(keras.tree.map_structure(one_example, inputs))  # An export reads their shapes.
    return served


class _MatchesColumns:
    """A mixin, listed before `keras.Model`, that matches a data frame's columns by label."""

    def training_columns(self) -> Columns:
        raise NotImplementedError

    def __call__(self, inputs: Nest, *arguments: Any, **options: Any) -> Nest:
        return self._on_matched("__call__", inputs, *arguments, **options)

    def predict(self, x: Nest, *arguments: Any, **options: Any) -> Nest:
        return self._on_matched("predict", x, *arguments, **options)

    def predict_on_batch(self, x: Nest) -> Nest:
        return self._on_matched("predict_on_batch", x)

    def _on_matched(self, method: str, x: Nest, *arguments: Any, **options: Any) -> Nest:
        x = arrays.match_columns("x", x, self.training_columns())
        return getattr(super(), method)(x, *arguments, **options)


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class Labelled(_MatchesColumns, keras.Model):
    """A functional model that ends in a `ServedPosterior`."""

    def training_columns(self) -> Columns:
        return self.layers[-1].training_columns()


class _Settings(NamedTuple):
    shares: tuple[float, ...]
    likelihood: Likelihoods
    columns: Columns
    decider: Decider | None


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedPosterior(_MatchesColumns, keras.Model):
    """Summarises the networks' draws. `as_model` returns it, or wraps it in the original inputs.

    `shares` has each draw's share of the mixture, one network's draws after another's. With a
    `level` of None, the interval is left to the `decider`.
    """

    def __init__(
        self,
        networks: Sequence["ServedDraws"],
        shares: Sequence[float],
        likelihood: Likelihoods,
        level: float | None,
        columns: Columns | None = None,
        decider: Decider | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False, "trainable": False})
        self.networks, self.level = list(networks), level
        settings = _Settings(tuple(shares), likelihood, columns or {}, decider)
        # Keras would track and wrap an attribute, but does not look inside a closure.
        self._settings = lambda: settings
        self._summaries = autodiff.TracedCall(self._summarise)

    def training_columns(self) -> Columns:
        return self._settings().columns

    def build(self, input_shape: Nest) -> None:
        """The networks have their weights already. Keras notes the shape, for an export."""

    def call(self, inputs: Nest) -> dict[str, Tensor]:
        with keras_internals.without_autocast():  # The networks have policies of their own.
            return self._summaries(inputs, self.variables)

    def get_config(self) -> dict[str, Any]:
        shares, likelihood, columns, decider = self._settings()
        parts = {"networks": list(self.networks), "likelihood": likelihood, "decider": decider}
        saved = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        plain = {"name": self.name, "shares": list(shares), "level": self.level, "columns": columns}
        return plain | saved

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        parts = config.keys() & {"networks", "likelihood", "decider"}
        load = keras.saving.deserialize_keras_object
        return cls(**config | {name: load(config[name]) for name in parts})

    def _summarise(self, inputs: Nest) -> dict[str, Tensor]:
        functions = [network.function for network in self.networks]
        decider = self._settings().decider
        inputs, groups = inputs if decider and decider.groups else (inputs, None)
        with compiling.outside_trace():
            for function in functions:
                function.program_for(inputs, xla=False)  # Tracing sets `has_noise`.
        found, for_means = self._outputs(inputs, functions)
        names = head_names(functions[0].model, functions[0].structure)
        results: dict[str, Tensor] = {}
        for index, likelihood in enumerate(per_head(self._settings().likelihood, names)):
            if likelihood is None:
                continue
            is_probability = any(function.is_probability[index] for function in functions)
            check_last_layer(likelihood, is_probability=is_probability)
            prefix = f"{names[index].replace('/', '_')}_" if len(names) > 1 else ""
            mixture = self._mixture(likelihood, [heads[index] for heads in found])
            own = self._of_head(likelihood, mixture)
            if for_means is not None:
                own = self._split(likelihood, own, [heads[index] for heads in for_means])
            if decider:
                own |= decider(index, mixture, own, groups)
            results |= {prefix + name: value for name, value in own.items()}
        return results

    def _outputs(self, inputs: Nest, functions: list[ModelFunction]) -> tuple[Nest, Nest]:
        """For each network and head, `[noises, draws, examples, ...]`.

        The first result is the mixture's. The second has every draw under the same noises; it is
        None for a model without noise, and empty if the noise cannot be repeated.
        """
        if not any(function.has_noise for function in functions):
            found = [network.call(inputs) for network in self.networks]
            return keras.tree.map_structure(lambda each: ops.expand_dims(each, 0), found), None
        count, found, for_means = len(self._settings().shares), [], []
        is_seeded = not any(function.has_unseeded_noise for function in functions)
        for network in self.networks:
            mixed = keys_of_mixture(network.positions.tolist(), count)
            common = common_keys(len(network.positions))
            heads = network.under_noises(inputs, np.vstack([mixed, common]) if is_seeded else mixed)
            found.append([each[: len(mixed)] for each in heads])
            for_means.append([each[len(mixed) :] for each in heads])
        return found, for_means if is_seeded else []

    def _mixture(self, likelihood: Likelihood, parts: list[Tensor]) -> Mixture:
        if not all(are_compatible(part.shape[2:], parts[0].shape[2:]) for part in parts):
            raise ValueError(
                "The merged posteriors must give outputs of one shape. Received: "
                f"{[part.shape[2:] for part in parts]}"
            )
        outputs = ops.concatenate([cast_outputs(likelihood, part) for part in parts], 1)
        repeats, outputs = outputs.shape[0], ops.reshape(outputs, (-1, *ops.shape(outputs)[3:]))
        dtype = "float64" if outputs.dtype == "float64" else "float32"
        shares = np.tile(self._settings().shares, repeats) / repeats
        return Mixture.of(likelihood, outputs, ops.cast(shares, dtype))

    def _split(
        self, likelihood: Likelihood, results: dict[str, Tensor], parts: list[Tensor]
    ) -> dict[str, Tensor]:
        """Splits the uncertainty as `NoisyPrediction` does; without `parts`, leaves it out."""
        others = {k: v for k, v in results.items() if k not in ("epistemic", "aleatoric")}
        if not parts or len(others) != len(results) - 2:
            return others
        means = self._mixture(likelihood, parts).draw_means()  # `[examples, components, ...]`
        shape = (-1, parts[0].shape[0], len(self._settings().shares), *ops.shape(means)[2:])
        means = ops.swapaxes(ops.mean(ops.reshape(means, shape), 1), 0, 1)
        task = distribution_at(likelihood, parts[0][0, 0]).task
        of_draws = self._mixture(likelihood_of_means(task), [ops.expand_dims(means, 0)])
        epistemic, aleatoric = split_uncertainty(
            of_draws.epistemic(), results["epistemic"], results["aleatoric"]
        )
        spread = {} if task == "regression" else {"stddev": of_draws.stddev()}
        return results | spread | {"epistemic": epistemic, "aleatoric": aleatoric}

    def _of_head(self, likelihood: Likelihood, mixture: Mixture) -> dict[str, Tensor]:
        results = {}
        # A user's distribution may lack a moment or a CDF; what needs it is left out.
        for name in ("mean", "stddev", "epistemic", "aleatoric"):
            with contextlib.suppress(NotImplementedError):
                results[name] = getattr(mixture, name)()
        if mixture.is_regression and self.level:
            with contextlib.suppress(NotImplementedError):
                ends = mixture.quantiles([(1 - self.level) / 2, (1 + self.level) / 2])
                results["low"], results["high"] = ops.unstack(ends, 2, 1)
        if not results and self.level:
            raise NotImplementedError(f"The distribution of {likelihood} has no mean and no CDF.")
        return results


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedDraws(keras.Layer):
    """The draws of one network, as a layer that gives each head's `[draws, examples, ...]`.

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
        self._add("keys", (num_draws, 2), compiling.KEY_DTYPE)
        for i, variable in enumerate(function.slots):
            leading = [num_draws] if i in self._own else []
            self._add(f"weight_{i}", (*leading, *variable.shape), variable.dtype)
        self._resources = graphs.tables_holder(function.tables)
        self._noise = _NoiseCache()
        self._renew_noise_after(self.weights[-1])
        self.built = True

    @classmethod
    def of(cls, group: DrawGroup, name: str) -> Self:
        positions = list(group.draws)
        stack = group.read(positions)
        layer = cls(group.function, list(stack.own), len(positions), positions, name=name)
        keys, *weights = layer.weights
        keys.assign(ops.cast(stack.keys, keys.dtype))
        for i, value in (stack.shared | stack.own).items():
            weights[i].assign(np.array(value))  # A copy: on JAX, `predict` donates these buffers.
        return layer

    def call(self, inputs: Nest) -> list[Tensor]:
        function = self._cut(inputs, key_size=2)
        with compiling.outside_trace():
            fixed = self._fixed_noise(function)
        noise, vectorize = list(map(ops.convert, fixed)), self._should_vectorize(function)
        return run_draws(function, self._stack(), inputs, noise=noise, vectorize=vectorize).values

    def under_noises(self, inputs: Nest, keys: np.ndarray) -> list[Tensor]:
        """`[noises, draws, examples, ...]`, for `keys[noises, draws, 2]` of the model's noise."""
        function, stack = self._cut(inputs, key_size=4), self._stack()
        features = function.features(stack.shared, inputs)
        vectorize = self._should_vectorize(function)

        def run(own: Tensor) -> list[Tensor]:
            noisy = stack.with_noise(own)
            return run_draws(function, noisy, inputs, features, vectorize=vectorize).values

        heads = function.outputs.values
        like = [compiling.spec([self._num_draws, *each.shape], each.dtype) for each in heads]
        stacked = ops.on_device(keys.astype(compiling.KEY_DTYPE))
        return compiling.loop_over_draws(run, stacked, like, for_export=True)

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
        with keras_internals.loading_alone():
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
        """An outer model's `set_weights` notifies no layer, but assigns the weights in order."""

        def assign(value: Any) -> Any:
            result = type(last).assign(last, value)
            for function, variables in self._noise.entries.values():
                for variable, noise in zip(variables, self._draw_noise(function), strict=True):
                    variable.assign(noise)
            return result

        vars(last)["assign"] = assign

    def _stack(self) -> Stack:
        keys, *weights = (ops.convert(variable) for variable in self.weights)
        shared = {i: value for i, value in enumerate(weights) if i not in self._own}
        return Stack(shared, {i: weights[i] for i in self._own}, ops.cast(keys, "uint32"))

    def _cut(self, inputs: Nest, key_size: int) -> CutFunction:
        with compiling.outside_trace():
            program = self.function.program_to_run(inputs, key_size, xla=False)
            if positions_read(self.function.variables, program.variables):
                values = {i: variable.numpy() for i, variable in enumerate(self.weights[1:])}
                self.function.refuse_live(program.variables, values)
            return CutFunction(self.function, program, self._own, for_export=True)

    def _should_vectorize(self, function: CutFunction) -> bool:
        examples = _TYPICAL_BATCH_SIZE / (_MORE_FOR_TABLES if schema_of(self.function.model) else 1)
        return function.suits_vectorizing(self._num_draws, examples)

    def _fixed_noise(self, function: CutFunction) -> list[Any]:
        """Mean-field weights and dropout masks. They follow from the keys, so are not saved."""
        if not function.noise_tensors:
            return []
        if function.program not in self._noise.entries:
            size = sum(math.prod(t.shape) * t.dtype.size for t in function.noise_tensors)
            _refuse_beyond_memory(size * self._num_draws)
            variables = list(map(compiling.untracked_variable, self._draw_noise(function)))
            self._noise.entries[function.program] = function, variables
        return self._noise.entries[function.program][1]

    def _draw_noise(self, function: CutFunction) -> list[Tensor]:
        stack, draw = self._stack(), compiling.jit(function.noise)
        each = [draw(stack.weights_of(index), key) for index, key in enumerate(stack.keys)]
        return [ops.stack(parts) for parts in zip(*each, strict=True)]


class _NoiseCache:
    """Hides the dict from Keras and TensorFlow, which would track it as a layer's attribute."""

    def __init__(self) -> None:
        self.entries: dict[graphs.Program, tuple[CutFunction, list[Any]]] = {}


def _refuse_beyond_memory(needed: int) -> None:
    """Building the model holds its weights three times over, on the host and on the device."""
    host, free = checks.total_memory(), devices.free_bytes()
    name = "memory" if free is None or host <= free else "device's free memory"
    if needed > (most := max(host if free is None else min(host, free), 1) / 4):
        raise MemoryError(
            f"As one model, these draws take {needed / 1e9:.1f} GB, more than a quarter of the "
            f"{name}. Thin them: `posterior[::{math.ceil(needed / most)}].as_model()`."
        )
