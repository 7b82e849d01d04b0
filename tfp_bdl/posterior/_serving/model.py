"""The mixture of a posterior's draws, as a Keras model."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling, keras_internals, ops, serving
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._data.frames import Columns
from tfp_bdl._model import own_noise
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.heads import head_names, per_head
from tfp_bdl.likelihoods import Likelihood, _scoring, _targets
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.likelihoods._mixture import Mixture
from tfp_bdl.likelihoods._quantiles import Levels
from tfp_bdl.likelihoods._summarising import mixture_of
from tfp_bdl.posterior import _noisy
from tfp_bdl.posterior._serving.labelled import ReadsLabels
from tfp_bdl.posterior._serving.network import ServedDraws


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
        self._summaries = serving.TracedCall(self._summarise)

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
            _scoring.check_last_layer(likelihood, is_squashed=is_squashed)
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
            mixed = own_noise.keys_of_mixture(network.positions.tolist(), count)
            common = own_noise.common_keys(len(network.positions))
            heads = network.under_noises(inputs, np.vstack([mixed, common]) if is_seeded else mixed)
            found.append([each[: len(mixed)] for each in heads])
            for_means.append([each[len(mixed) :] for each in heads])
        return found, for_means if is_seeded else []

    def _mixture(self, likelihood: Likelihood, parts: list[Tensor]) -> Mixture:
        if not all(_targets.are_compatible(part.shape[2:], parts[0].shape[2:]) for part in parts):
            raise ValueError(
                "The merged posteriors must give outputs of one shape. Received: "
                f"{[part.shape[2:] for part in parts]}"
            )
        outputs = ops.concatenate([_scoring.cast_outputs(likelihood, part) for part in parts], 1)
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
        task = _scoring.law_of(likelihood, parts[0][0, 0]).task
        of_draws = self._mixture(_noisy.reader_of_means(task), [ops.expand_dims(means, 0)])
        epistemic, aleatoric = _noisy.split(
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
