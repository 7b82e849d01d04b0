"""A model's heads as the targets of regressions, and the layers that give each head.

A layer is an output layer if a head's logits or means are its outputs, up to a reshape, an average
over positions, a constant factor and an added term. Its regression is then exact. Such layers are
found by replacing each layer's outputs with random values, and measuring how the heads respond.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._keras import Substitution, fitting, keras_internals
from tfp_bdl._model import (
    check_likelihood,
    head_names,
    head_targets,
    likelihood_of,
    loss_as_object,
    per_head,
)
from tfp_bdl.initializers._flow import Flow, Override
from tfp_bdl.initializers._layers import is_convolution
from tfp_bdl.layers import LearnedScale, MeanFieldLinear, carries_kl
from tfp_bdl.likelihoods import Likelihoods, check_last_layer, distribution_at, read_targets
from tfp_bdl.metrics import unmasked

_TOLERANCE = 0.02  # The relative error of a head's response. Half precision must pass.
_STOCK_ERRORS = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh")
_USABLE = (likelihoods.Categorical, likelihoods.Bernoulli, likelihoods.Normal, likelihoods.Laplace)


@dataclasses.dataclass(frozen=True)
class Head:
    """One scored output. Its methods return arrays with the shape of its logits or means."""

    index: int
    likelihood: Any
    names: list[str]
    has_known_noise: bool  # It is False for a stock regression loss, which has no scale.

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.likelihood, likelihoods.Categorical | likelihoods.Bernoulli)

    @property
    def has_raw_scales(self) -> bool:
        return not self.is_classifier and self.likelihood.scale is None

    def location(self, outputs: Nest) -> np.ndarray:
        distribution = distribution_at(self.likelihood, self._own(outputs))
        return self.centred(np.asarray(distribution.location(), np.float64))

    def centred(self, location: np.ndarray) -> np.ndarray:
        """Removes the shift that a softmax ignores."""
        is_softmax = isinstance(self.likelihood, likelihoods.Categorical)
        return location - location.mean(axis=-1, keepdims=True) if is_softmax else location

    def raw_scales(self, outputs: Nest) -> np.ndarray:
        return np.split(np.asarray(self._own(outputs), np.float64), 2, axis=-1)[1]

    def noise_variance(self, outputs: Nest) -> np.ndarray:
        return np.array(distribution_at(self.likelihood, self._own(outputs)).variance())

    def scale_above_floor(self, noise_variance: np.ndarray) -> np.ndarray:
        """The scale of this noise minus the likelihood's `min_scale`, kept above 0."""
        floor = self._scale_of(self.least_noise(len(noise_variance)))
        return np.maximum(self._scale_of(noise_variance) - floor, 0.01 * floor)

    def least_noise(self, units: int) -> np.ndarray:
        """For each unit, the variance at the likelihood's `min_scale`."""
        floor = np.resize(getattr(self.likelihood, "min_scale", 0.0), units)
        return np.square(floor / self._scale_of(np.ones(units)))

    def is_scored(self, outputs: Nest, shape: tuple[int, ...]) -> np.ndarray:
        """An array of this shape that is False at the steps that Keras masks as padding."""
        return unmasked(keras_internals.mask_of(self._own(outputs)), shape)

    def targets(self, y: Nest, outputs: Nest) -> np.ndarray:
        """Real values, or indicators of the classes. The likelihood checks them."""
        own = head_targets(y, self.names, [i == self.index for i in range(len(self.names))])
        values = self._own(outputs)
        mask = keras_internals.mask_of(values)
        if np.asarray(own[self.index]).dtype.kind not in "biuf":
            raise TypeError(f"The targets `y` must be numbers. Received: {own[self.index].dtype}")
        read = np.array(read_targets(self.likelihood, own[self.index], values, mask))
        if isinstance(self.likelihood, likelihoods.Categorical):
            return read[..., np.newaxis] == np.arange(values.shape[-1])
        return read > 0 if self.is_classifier else read

    def _scale_of(self, noise_variance: np.ndarray) -> np.ndarray:
        is_laplace = isinstance(self.likelihood, likelihoods.Laplace)
        return np.sqrt(noise_variance / (2 if is_laplace else 1))

    def _own(self, outputs: Nest) -> Tensor:
        return keras.tree.flatten(outputs)[self.index]


@dataclasses.dataclass(frozen=True)
class Link:
    """How some of a layer's units reach a head."""

    head: Head
    units: slice
    layout: np.ndarray  # `[positions, units]`: where each output lands in the flattened head.
    is_pooled: bool
    gain: np.ndarray  # The constant factor between each unit and the head.

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """Rearranges values from the head's shape to `[examples, positions, units]`."""
        return values.reshape(len(values), -1)[:, self.layout]


@dataclasses.dataclass
class Links:
    """The output layers, and the layers that give the heads' raw scales."""

    locations: dict[MeanFieldLinear, Link] = dataclasses.field(default_factory=dict)
    scales: dict[MeanFieldLinear, Link] = dataclasses.field(default_factory=dict)
    learned_scales: dict[int, LearnedScale] = dataclasses.field(default_factory=dict)  # By head.

    def learns_noise(self, head: Head) -> bool:
        """Whether a layer that I-BLM sets gives the head's noise scale."""
        has_scale_layer = any(link.head is head for link in self.scales.values())
        return has_scale_layer or head.index in self.learned_scales


def scored_by(model: keras.Model, outputs: Nest, likelihood: Likelihoods) -> list[Head]:
    """The heads that the given likelihood, or else the compiled loss, scores."""
    losses = check_likelihood(likelihood) or getattr(model, "loss", None)
    if all(loss is None for loss in keras.tree.flatten(losses)):
        raise ValueError(
            "`model` must be compiled with a loss, or a `likelihood` given, to say what the "
            "targets are. Received: neither"
        )
    names, heads = head_names(model, outputs), []
    for index, loss in enumerate(per_head(losses, names)):
        if loss is not None:
            found = likelihood_of(loss)
            if not isinstance(found, _USABLE) and not _is_stock_error(loss):
                raise ValueError(
                    "I-BLM regresses on real targets or class labels, so the loss must be "
                    "`likelihoods.Normal`, `Laplace`, `Categorical`, `Bernoulli` or a stock "
                    f"counterpart; or pass one of those as `likelihood`. Received: loss={loss!r}"
                )
            heads.append(Head(index, found or likelihoods.Normal(1.0), names, found is not None))
            is_probability = fitting.is_probability(keras.tree.flatten(outputs)[index])
            check_last_layer(heads[-1].likelihood, is_probability=is_probability)
    return heads


def find_links(flow: Flow, layers: list[MeanFieldLinear], heads: list[Head]) -> Links:
    """Which of the `layers`, and which `LearnedScale` layers of the model, give the heads."""
    links, baseline = Links(), flow.probe_with(zeroing(layers))
    for layer in layers:
        perturbations, outputs = _perturb(flow, layer, layers)
        for head in heads:
            response = head.location(outputs) - head.location(baseline)
            if link := _match(head, perturbations, response, is_scale=False):
                links.locations.setdefault(layer, link)
            elif _ends_in_activation(layer, perturbations, response, head):
                raise ValueError(
                    f"I-BLM cannot regress through the activation of the layer {layer.name!r}, "
                    "which must give the logits or means themselves. Remove the activation, or "
                    f"freeze the layer during I-BLM. Received: activation={layer.activation!r}"
                )
            if head.has_raw_scales and layer.use_bias:
                response = head.raw_scales(outputs) - head.raw_scales(baseline)
                if link := _match(head, perturbations, response, is_scale=True):
                    links.scales.setdefault(layer, link)
    fitted = {link.head.index for link in links.locations.values()}
    links.scales = {k: link for k, link in links.scales.items() if link.head.index in fitted}
    for other in filter(_is_settable_scale, keras_internals.all_layers(flow.model)):
        with Substitution([other.raw_scale], [other.raw_scale + 1]):
            outputs = flow.probe_with(zeroing(layers))
        for head in (head for head in heads if head.has_raw_scales):
            if np.allclose(head.raw_scales(outputs) - head.raw_scales(baseline), 1, _TOLERANCE):
                links.learned_scales[head.index] = other
    return links


def zeroing(layers: Collection[MeanFieldLinear]) -> Override:
    """An override that replaces these layers' outputs by zero."""
    return lambda layer, _: np.zeros(()) if layer in layers else None


def _is_stock_error(loss: Any) -> bool:
    loss = loss_as_object(loss)
    name = getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "") in _STOCK_ERRORS


def _is_settable_scale(layer: keras.Layer) -> bool:
    if not isinstance(layer, LearnedScale) or not layer.built:
        return False
    return layer.trainable and not carries_kl(layer.raw_scale)


def _perturb(flow: Flow, layer: MeanFieldLinear, layers: list[MeanFieldLinear]) -> Any:
    """Random outputs `[examples, positions, units]` for the layer, and the model's outputs then.

    The first is None for a convolution that is called several times, which is no output layer.
    """
    rng, half = np.random.default_rng(0), flow.probe_size // 2
    draws = [rng.standard_normal((half, *shape), np.float32) for shape in flow.shapes[layer]]
    calls = [np.concatenate([draw, -draw]) for draw in draws]  # Both signs, to expose a ReLU.
    outputs = flow.probe_with(
        lambda other, i: calls[i] if other is layer else zeroing(layers)(other, i)
    )
    if is_convolution(layer) and len(calls) > 1:
        return None, outputs
    return np.concatenate([c.reshape(len(c), -1, c.shape[-1]) for c in calls], axis=1), outputs


def _match(head: Head, perturbations: Any, response: np.ndarray, *, is_scale: bool) -> Link | None:
    """The link under which the head's response is proportional to the perturbations, if any."""
    if perturbations is None or not response.any() or not np.isfinite(response).all():
        return None
    width, size = perturbations.shape[-1], math.prod(response.shape[1:])
    spans = [slice(0, width)]
    if head.has_raw_scales:  # One layer may give both the means and the raw scales.
        spans.append(slice(width // 2, width) if is_scale else slice(0, width // 2))
    for units, is_pooled in itertools.product(spans, (False, True)):
        view = perturbations[..., units]
        if is_pooled:
            view = view.mean(axis=1, keepdims=True)
        if view[0].size != size:
            continue
        positions, count = view.shape[1:]
        places = np.arange(size)
        for layout in (places.reshape(positions, count), places.reshape(count, positions).T):
            link = Link(head, units, layout, is_pooled, np.ones(count))
            expected = np.empty((len(view), size))
            expected[:, layout] = view
            expected = link.arrange(head.centred(expected.reshape(response.shape)))
            gain = _gain(expected, link.arrange(response), head.is_classifier)
            if gain is not None:
                return dataclasses.replace(link, gain=gain)
    return None


def _ends_in_activation(
    layer: MeanFieldLinear, perturbations: Any, response: np.ndarray, head: Head
) -> bool:
    """Whether the head is the layer's own outputs, after an activation that nothing undoes."""
    if perturbations is None or perturbations.size != response.size or not response.any():
        return False
    if layer.activation is keras.activations.linear:
        return False
    change = np.asarray(layer.activation(perturbations) - layer.activation(0 * perturbations))
    return np.allclose(head.centred(change.reshape(response.shape)), response, atol=_TOLERANCE)


def _gain(expected: np.ndarray, found: np.ndarray, is_shared: bool) -> np.ndarray | None:
    """The factor of each unit, if `found` is proportional to `expected`."""
    gain = (expected * found).sum(axis=(0, 1)) / np.square(expected).sum(axis=(0, 1))
    gain = np.full_like(gain, gain.mean()) if is_shared else gain
    error, signal = (np.square(a).sum(axis=(0, 1)) for a in (found - gain * expected, found))
    if not (error < _TOLERANCE**2 * signal).all():
        return None
    return np.where(np.abs(gain - 1) < _TOLERANCE / 4, 1.0, gain)
