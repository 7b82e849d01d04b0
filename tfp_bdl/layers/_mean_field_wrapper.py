"""The `MeanField` wrapper, which runs any layer on samples of its weights."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend import Layout, compiling, ops, path_of, positions_of
from tfp_bdl._base import Distribution, Nest, Tensor, checks
from tfp_bdl._keras import apply, has_users_layer, keras_internals, probes
from tfp_bdl.layers import _gaussian
from tfp_bdl.layers._mean_field import Gaussian, MeanFieldLayer, is_intercepted
from tfp_bdl.layers._variational import carries_kl, variational_layers


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class MeanField(MeanFieldLayer):
    """Gives each trainable weight of any layer an independent Gaussian posterior.

    Call the wrapper as you would call `layer`. It runs `layer` on a sample of the weights, whatever
    `training` is. One sample serves a whole forward pass of the model: all its examples, time steps
    and calls of this layer. The wrapper adds `kl_weight * KL / num_data` to the loss, once per
    step. For dense and convolutional layers, prefer `MeanFieldDense` or `MeanFieldConv2D` and the
    like, whose gradients are less noisy.

    The method is that of Blundell et al. 2015, [Weight Uncertainty in Neural
    Networks](https://arxiv.org/abs/1505.05424), and of Fortunato, Blundell & Vinyals 2017,
    [Bayesian Recurrent Neural Networks](https://arxiv.org/abs/1704.02798).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> layer = bdl.layers.MeanField(keras.layers.GRU(4), num_data=1000)
    >>> layer(np.ones((8, 5, 2))).shape
    TensorShape([8, 4])
    >>> {name: tuple(each.event_shape) for name, each in layer.posteriors.items()}
    {'gru_cell/kernel': (2, 12), 'gru_cell/recurrent_kernel': (4, 12), 'gru_cell/bias': (2, 12)}

    Args:
        layer: The layer to wrap, built or not. Its weights become the means, so do not also train
            it elsewhere. Weights that are frozen inside a trainable layer stay fixed numbers, and
            no weight may have a constraint. Wrap a whole recurrent or `Bidirectional` layer, and
            not a part of one.
        num_data: The number of training examples. `fit` refuses a number that it can see is wrong.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict from patterns of the
            weights' paths to priors. It replaces the weights' regularizers, and must be given if
            they have any. It must not be None or `Hierarchical`.
        kl_weight: The factor on the KL; 1 gives the Bayesian posterior. It can be set at any time.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses to train with it.
        initial_scale: Every weight's standard deviation at the start.
        seed: The seed of the noise.
        **kwargs: The keywords of `keras.Layer`, such as `name` and `trainable`.

    Attributes:
        layer: The wrapped layer.
    """

    trainable: bool

    def __init__(
        self,
        layer: keras.Layer,
        *,
        num_data: int,
        prior: priors.PriorSpec = priors.DEFAULT,
        kl_weight: float = 1.0,
        use_mean: bool = False,
        initial_scale: float = 0.01,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        _require_plain(layer)
        defaults = {"dtype": layer.dtype_policy, "trainable": layer.trainable}
        super().__init__(
            num_data=num_data,
            prior=prior,
            kl_weight=kl_weight,
            use_mean=use_mean,
            initial_scale=initial_scale,
            seed=seed,
            **defaults | kwargs | {"autocast": False},
        )
        self.layer = layer
        self._positions: tuple[int, ...] | None = None  # Where the means are in `layer.weights`.
        # It is 0 until `build` has run. Keras sets `built` on loading, even if `build` has not.
        self._num_weights = 0
        keras_internals.take_arguments_as(self, layer)

    @property
    def posteriors(self) -> dict[str, Distribution]:
        """Each weight's posterior as TFP's `Independent(Normal)`, by its path inside the layer."""
        return {name: self._posterior(name) for name in self._gaussians()}

    @property
    def priors(self) -> dict[str, Distribution]:
        """Each weight's prior as a TFP distribution of its shape, by its path inside the layer."""
        return {name: self._prior(name) for name in self._gaussians()}

    @property
    def supports_masking(self) -> bool:
        return self.layer.supports_masking

    @supports_masking.setter
    def supports_masking(self, value: bool) -> None:
        self.layer.supports_masking = value

    @compiling.without_autograph
    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        if not self._num_weights:
            _build_by_calling(self.layer, args, kwargs)
            self.build()
        return super().__call__(*args, **kwargs)

    def build(self, *shapes: Any, **named_shapes: Any) -> None:
        if self._num_weights:
            return
        if not self.layer.built:
            self.layer.build(*shapes, **named_shapes)
        _require_plain(self.layer)
        if any(map(keras_internals.is_rematerialized, keras_internals.all_layers(self))):
            raise ValueError(
                "A `MeanField` and its layer must not be made in a `keras.RematScope`, whose "
                "backward pass would not see the sampled weights."
            )
        weights = self.layer.weights
        if self._positions is None:
            self._positions = tuple(positions_of(self._checked_means(), weights))
        means = [weights[position] for position in self._positions]
        for mean in means:
            mean.regularizer = None
        self._priors = priors.resolve(self.prior, means)
        self._names = _names_of(means, self.layer)
        self._raw_scales = [
            self._add_raw_scale(name.replace("/", "_"), mean)
            for name, mean in zip(self._names, means, strict=True)
        ]
        self._build_state([*self._raw_scales, *means])
        self._num_weights = len(weights)
        if not self.trainable:
            self.trainable = False  # Keras's setter now reaches the wrapped layer too.

    @compiling.without_autograph
    def call(self, *args: Any, **kwargs: Any) -> Nest:
        with keras_internals.without_autocast():
            values = self._sample()
        means = self._means()
        watched = means if has_users_layer(self.layer) else ()
        result = apply(
            self.layer, means, values, lambda copy: copy(*args, **kwargs), watched=watched
        )
        if overwritten := result.changed(means):
            raise ValueError(
                f"The layer {self.layer.name!r} assigns its own weights {overwritten}, as spectral "
                "normalisation does, so they cannot be sampled. Leave it deterministic."
            )
        for variable, value in result.updates:  # The layer's other state changes as usual.
            variable.assign(value)
        for loss in result.added_losses:
            self.add_loss(loss)
        return result.outputs

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Nest:
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Nest:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Nest, previous_mask: Nest = None) -> Nest:
        return self.layer.compute_mask(inputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {"layer": keras.saving.serialize_keras_object(self.layer)}
        if self.built and isinstance(self.prior, Mapping):  # Paths change when a model is loaded.
            config["prior"] = priors.serialize(priors.by_path(self._means(), self._priors))
        return config | {"positions": self._positions and list(self._positions)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = config | {"layer": keras.saving.deserialize_keras_object(config["layer"])}
        positions = config.pop("positions")
        layer = super().from_config(config)
        layer._positions = positions and tuple(positions)  # noqa: SLF001
        return layer

    def get_build_config(self) -> dict[str, Any] | None:
        return {"num_weights": self._num_weights} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        """If the wrapped layer does not have all its weights yet, the first call builds it."""
        if self.layer.built and len(self.layer.weights) == config["num_weights"]:
            self.build()

    def _checked_means(self) -> list[keras.Variable]:
        if not (means := weights_to_sample(self.layer)):
            raise ValueError(checks.message("layer", "one with trainable weights", self.layer))
        if len(dtypes := {mean.dtype for mean in means}) > 1:
            raise ValueError(f"The weights of `layer` must be of one dtype. Received: {dtypes}")
        refuse_constraints_and_regularizers(means, self.prior)
        return means

    def _means(self) -> list[keras.Variable]:
        """The means are looked up, since Keras would save a list of them a second time."""
        if len(weights := self.layer.weights) != self._num_weights:
            raise ValueError(
                f"The layer {self.layer.name!r} has made weights since it was built, which would "
                "not be sampled. Call it once before wrapping it in `MeanField`."
            )
        return [weights[position] for position in self._positions or ()]

    def _gaussians(self) -> dict[str, Gaussian]:
        self._require_built()
        each = map(Gaussian, self._means(), self._raw_scales, self._priors)
        return dict(zip(self._names, each, strict=True))

    def _sample(self) -> list[Tensor]:
        weights = self._read_weights()
        if is_intercepted():  # An initialiser is running the model, and needs no noise.
            return weights.means
        # All the weights are drawn as one row, since each draw takes hundreds of operations.
        layout = Layout(weights.means)
        row = _gaussian.Weights(*([ops.expand_dims(layout.flatten(each), 0)] for each in weights))
        if (key := self._held_key()) is not None:
            [sample] = _gaussian.weights_of_draw(row, key)
        else:
            # The steps of a loop inside the model share the sample. A loop around the model, such
            # as a user's training loop, needs a new one in each step.
            with compiling.outside_control_flow(probes.count_traces_in_pass()) as trace:
                key = self._key_of_pass(trace)
            [sample] = _gaussian.sampled_weights(row, _gaussian.Noise(key, self._noise_gain.value))
        return layout.split(ops.squeeze(sample, 0))


def can_be_wrapped(layer: keras.Layer) -> bool:
    return not variational_layers(layer) and not any(map(carries_kl, layer.weights))


def require_plain_weights(layer: keras.Layer) -> None:
    """Refuses quantised weights, and LoRA's, which Keras merges into the kernel on saving."""
    for each in keras_internals.all_layers(layer):
        if getattr(each, "lora_enabled", False) or each.quantization_mode:
            raise ValueError(
                f"A mean-field layer must not use LoRA or quantisation. Received: {each.name!r}"
            )


def refuse_constraints_and_regularizers(
    means: Sequence[keras.Variable], prior: priors.PriorSpec
) -> None:
    """A mean-field layer would ignore both. A prior that the user gave replaces regularizers."""
    priors.require_unconstrained(means)
    if prior is priors.DEFAULT and (found := [path_of(v) for v in means if v.regularizer]):
        raise ValueError(
            f"`prior` must be given, since it takes the place of the regularizers of {found}. A "
            "penalty `c * sum(w**2)` is the prior `Normal((2 * c * num_data) ** -0.5)`."
        )


def weights_to_sample(layer: keras.Layer) -> list[keras.Variable]:
    """The trainable weights; of a frozen layer, those that unfreezing it would train."""
    return layer.trainable_weights if layer.trainable else keras_internals.created_trainable(layer)


def _require_plain(layer: Any) -> None:
    if not isinstance(layer, keras.Layer) or not can_be_wrapped(layer):
        rule = "a Keras layer that is not variational already, in whole or in part"
        raise TypeError(checks.message("layer", rule, layer))
    require_plain_weights(layer)


def _build_by_calling(layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    def symbolic(value: Any) -> Any:
        is_tensor = hasattr(value, "shape") and hasattr(value, "dtype")
        return keras.KerasTensor(tuple(value.shape), value.dtype) if is_tensor else value

    args, kwargs = keras.tree.map_structure(symbolic, (args, kwargs))
    if not layer.built:
        layer(*args, **kwargs)
    if not all(each.built for each in keras_internals.all_layers(layer)):
        keras.Operation.compute_output_spec(layer, *args, **kwargs)  # This traces `call`.


def _names_of(variables: Sequence[keras.Variable], layer: keras.Layer) -> tuple[str, ...]:
    """Their paths inside the layer. Equal paths get the variable's position as a suffix."""
    paths = [f"/{path_of(each)}".split(f"/{layer.name}/", 1)[-1].lstrip("/") for each in variables]
    return tuple(p if paths.count(p) == 1 else f"{p}_{i}" for i, p in enumerate(paths))
