"""The mixture of a posterior's draws, as a Keras model."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, ops
from tfp_bdl._base import Nest, Tensor, silenced
from tfp_bdl._data import Columns, arrays
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import (
    ModelFunction,
    common_keys,
    has_preprocessor,
    head_names,
    keys_of_mixture,
    per_head,
    raw_inputs,
)
from tfp_bdl._posterior import predicting
from tfp_bdl._posterior.running import DrawCache, DrawGroup
from tfp_bdl._posterior.served_network import ServedDraws, refuse_beyond_memory
from tfp_bdl._store import columns_of_draws
from tfp_bdl._units import network_of
from tfp_bdl.likelihoods import (
    Levels,
    Likelihood,
    Likelihoods,
    Mixture,
    are_compatible,
    cast_outputs,
    check_last_layer,
    law_at,
    mixture_of,
)

# MERGED labelled:
# Served models that read a data frame's columns by their labels, as their posterior does.


class ReadsLabels:
    """To come before `keras.Model` among the bases of a class."""

    def training_columns(self) -> arrays.Columns:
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
class Labelled(ReadsLabels, keras.Model):
    """A functional model that ends in a `ServedPosterior`."""

    def training_columns(self) -> arrays.Columns:
        return self.layers[-1].training_columns()


# MERGED model


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedPosterior(ReadsLabels, keras.Model):
    """What `Posterior.as_model` returns, or wraps with the original inputs.

    `shares` has the weight of each draw, one network's after another's.
    """

    def __init__(
        self,
        networks: Sequence[ServedDraws],
        shares: Sequence[float],
        likelihood: Likelihoods,
        level: float,
        columns: Columns | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False, "trainable": False})
        self.networks, self.level = list(networks), level
        # In a closure, which Keras does not search for things to track.
        self._reading = lambda: (tuple(shares), likelihood, columns or {})
        self._summaries = autodiff.TracedCall(self._summarise)

    def training_columns(self) -> Columns:
        return self._reading()[2]

    def build(self, input_shape: Nest) -> None:
        """The networks have their weights already. Keras notes the shape, for an export."""

    def call(self, inputs: Nest) -> dict[str, Tensor]:
        with keras_internals.without_autocast():  # The networks have policies of their own.
            return self._summaries(inputs, self.variables)

    def get_config(self) -> dict[str, Any]:
        shares, likelihood, columns = self._reading()
        parts = {"networks": list(self.networks), "likelihood": likelihood}
        saved = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        plain = {"name": self.name, "shares": list(shares), "level": self.level, "columns": columns}
        return plain | saved

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        load = keras.saving.deserialize_keras_object
        return cls(**config | {name: load(config[name]) for name in ("networks", "likelihood")})

    def _summarise(self, inputs: Nest) -> dict[str, Tensor]:
        functions = [network.function for network in self.networks]
        with compiling.outside_trace():
            for function in functions:
                function.program_for(inputs, xla=False)  # It shows whether the model has noise.
        found, for_means = self._outputs(inputs, functions)
        names = head_names(functions[0].model, functions[0].structure)
        results: dict[str, Tensor] = {}
        for index, likelihood in enumerate(per_head(self._reading()[1], names)):
            if likelihood is None:
                continue
            is_squashed = any(function.is_squashed[index] for function in functions)
            check_last_layer(likelihood, is_squashed=is_squashed)
            prefix = f"{names[index].replace('/', '_')}_" if len(names) > 1 else ""
            own = self._of_head(likelihood, [heads[index] for heads in found])
            if for_means is not None:
                own = self._split(likelihood, own, [heads[index] for heads in for_means])
            results |= {prefix + name: value for name, value in own.items()}
        return results

    def _outputs(self, inputs: Nest, functions: list[ModelFunction]) -> tuple[Nest, Nest]:
        """For each network and head, `[noises, draws, examples, ...]`.

        The first are the mixture's. The second are under common noise, and None without any noise.
        """
        if not any(function.has_noise for function in functions):
            found = [network.call(inputs) for network in self.networks]
            return keras.tree.map_structure(lambda each: ops.expand_dims(each, 0), found), None
        count, found, for_means = len(self._reading()[0]), [], []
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
        shares = np.tile(self._reading()[0], repeats) / repeats
        return mixture_of(likelihood, outputs, ops.cast(shares, dtype))

    def _split(
        self, likelihood: Likelihood, results: dict[str, Tensor], parts: list[Tensor]
    ) -> dict[str, Tensor]:
        """As `NoisyPrediction` does. Without `parts` the two keys of the split are left out."""
        others = {k: v for k, v in results.items() if k not in ("epistemic", "aleatoric")}
        if not parts or len(others) != len(results) - 2:
            return others
        means = self._mixture(likelihood, parts).draw_means()  # `[examples, components, ...]`
        shape = (-1, parts[0].shape[0], len(self._reading()[0]), *ops.shape(means)[2:])
        means = ops.swapaxes(ops.mean(ops.reshape(means, shape), 1), 0, 1)
        task = law_at(likelihood, parts[0][0, 0]).task
        of_draws = self._mixture(predicting.reader_of_means(task), [ops.expand_dims(means, 0)])
        epistemic, aleatoric = predicting.split(
            of_draws.epistemic(), results["epistemic"], results["aleatoric"]
        )
        spread = {} if task == "regression" else {"stddev": of_draws.stddev()}
        return results | spread | {"epistemic": epistemic, "aleatoric": aleatoric}

    def _of_head(self, likelihood: Likelihood, parts: list[Tensor]) -> dict[str, Tensor]:
        mixture = self._mixture(likelihood, parts)
        results = {}
        # A user's distribution may lack a moment or a CDF; what needs it is left out.
        for name in ("mean", "stddev", "epistemic", "aleatoric"):
            with contextlib.suppress(NotImplementedError):
                results[name] = getattr(mixture, name)()
        if mixture.is_regression:
            with contextlib.suppress(NotImplementedError):
                dtype = "float64" if "float64" in (likelihood.dtype, parts[0].dtype) else "float32"
                levels = Levels.of([(1 - self.level) / 2, (1 + self.level) / 2], dtype)
                results["low"], results["high"] = ops.unstack(mixture.quantiles(levels), 2, 1)
        if not results:
            raise NotImplementedError(f"The distribution of {likelihood} has no mean and no CDF.")
        return results


# MERGED assembly:
# Making the served model of some draws.


def assemble(
    lineup: DrawCache, shares: np.ndarray, likelihood: Likelihoods, level: float
) -> keras.Model:
    declared = _common_inputs(lineup)
    for function in lineup.functions if declared is not None else ():
        _require_graph(function, _specs_of(declared))
    inputs = _guessed_inputs(lineup) if declared is None else declared
    cohorts = lineup.cohorts(None if inputs is None else _specs_of(inputs))
    refuse_beyond_memory(sum(cohort.bytes_held() for cohort in cohorts))
    order = [position for cohort in cohorts for position in cohort.positions]
    networks = [_network(lineup, cohort, number) for number, cohort in enumerate(cohorts)]
    columns, weights = columns_of_draws(lineup.chains), shares[order].tolist()
    served = ServedPosterior(networks, weights, likelihood, level, columns, name="mixture")
    if declared is not None:
        served = (Labelled if columns else keras.Model)(inputs, served(inputs), name="posterior")
        served(inputs)  # Keras converts to ONNX only a model that has been called.
    elif inputs is not None:
        served(keras.tree.map_structure(_one_example, inputs))  # An export reads their shapes.
    return served


def _network(lineup: DrawCache, cohort: DrawGroup, number: int) -> ServedDraws:
    draws = [lineup.draws[position] for position in cohort.positions]
    stack = cohort.stack(draws, list(map(cohort.own_values, draws)))
    network = ServedDraws(
        cohort.function, list(stack.own), len(draws), cohort.positions, name=f"draws_{number}"
    )
    network.hold(stack)
    return network


def _common_inputs(lineup: DrawCache) -> Nest:
    """The served model orders and casts its inputs once, for all the merged models."""
    declared = [_raw_inputs(function.model) for function in lineup.functions]
    known = [keras.tree.flatten(each) for each in declared if each is not None]
    orders = {tuple(tensor.name for tensor in each) for each in known}
    dtypes = {tuple(tensor.dtype for tensor in each) for each in known}
    if len(dtypes) > 1 or len(set(map(frozenset, orders))) < len(orders):
        raise ValueError(
            "To be served as one, merged models must take inputs of the same types, in one order. "
            f"Received: {[[(tensor.name, tensor.dtype) for tensor in each] for each in known]}"
        )
    return declared[0]


def _require_graph(function: ModelFunction, specs: Nest) -> None:
    try:
        program = function.program_for(specs, xla=False)
    except Exception as error:
        error.add_note("To be served, a model must be traceable, and not run only eagerly.")
        raise
    if any(getattr(head.shape, "rank", 0) is None for head in program.outputs.values):
        raise ValueError(
            "To be served, the model's outputs must have a known number of axes. Give `squeeze` "
            "its `axis`, or end with `ops.ensure_shape`."
        )


def _raw_inputs(model: keras.Layer) -> Nest:
    """Those that `model.predict` takes, if they are known."""
    declared = _declared_inputs(network_of(model))
    if not has_preprocessor(model):
        return declared
    return raw_inputs(model, _built_on(model) if declared is None else declared)


def _declared_inputs(model: keras.Layer) -> Nest:
    """New ones like those of a Sequential or functional model; None for a subclassed one."""

    def like(tensor: keras.KerasTensor) -> keras.KerasTensor:
        is_optional = any(e.output is tensor for e in model.layers if getattr(e, "optional", False))
        return keras.Input(
            tensor.shape[1:], dtype=tensor.dtype, name=tensor.name, optional=is_optional
        )

    if isinstance(model, keras.Function):
        return keras.tree.map_structure(like, model.input)
    inputs = getattr(model, "inputs", None) if isinstance(model, keras.Sequential) else None
    return like(inputs[0]) if inputs and len(inputs) == 1 else None


def _built_on(model: keras.Layer) -> Nest:
    """As Keras guesses to export a subclassed model: floats, of the shapes that it was built on."""
    shapes = (network_of(model).get_build_config() or {}).get("input_shape")
    with contextlib.suppress(TypeError, ValueError):
        return keras.tree.map_shape_structure(
            lambda shape: keras.KerasTensor((None, *shape[1:]), model.input_dtype), shapes
        )
    return None


def _guessed_inputs(lineup: DrawCache) -> Nest:
    if (inputs := _built_on(lineup.functions[0].model)) is None:
        return None
    with contextlib.suppress(Exception), silenced():  # The user's code may need other types.
        for function in lineup.functions:
            function.program_for(_specs_of(inputs), xla=False)
        return inputs
    return None


def _specs_of(inputs: Nest) -> Nest:
    specs = keras.tree.map_structure(lambda each: compiling.spec(each.shape, each.dtype), inputs)
    return keras.tree.lists_to_tuples(specs)


def _one_example(tensor: keras.KerasTensor) -> Tensor:
    return ops.namespace().zeros([size or 1 for size in tensor.shape], tensor.dtype)
