"""Finding the output layers, from the heads' response to a perturbation of each layer.

A layer is one if a head's logits or means are its outputs, up to a reshape, an average over
positions, a constant factor and an added term. That is what makes its regression exact.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import keras_internals
from tfp_bdl.initializers._flow import Flow, Override
from tfp_bdl.initializers._iblm.regressed_head import Head
from tfp_bdl.layers import LearnedScale
from tfp_bdl.layers._kl import carries_kl
from tfp_bdl.layers._mean_field.base import MeanFieldLayer

_TOLERANCE = 0.02  # Half precision must pass.
_ZERO = np.zeros(())


@dataclasses.dataclass(frozen=True)
class Link:
    """How some of a layer's units reach a head."""

    head: Head
    units: slice
    layout: np.ndarray  # `[positions, units]`: where each output lands in the flattened head.
    is_pooled: bool
    gain: np.ndarray  # The constant factor between each unit and the head.

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """Values shaped as the head, as `[examples, positions, units]`."""
        return values.reshape(len(values), -1)[:, self.layout]


@dataclasses.dataclass
class Links:
    """The output layers, and the layers that give a head's raw scales."""

    locations: dict[MeanFieldLayer, Link] = dataclasses.field(default_factory=dict)
    scales: dict[MeanFieldLayer, Link] = dataclasses.field(default_factory=dict)
    learned_scales: dict[int, LearnedScale] = dataclasses.field(default_factory=dict)  # By head.


def zeroing(layers: Any) -> Override:
    """An override that replaces these layers' outputs by zero."""
    return lambda layer, _: _ZERO if layer in layers else None


def find(flow: Flow, layers: list[MeanFieldLayer], heads: list[Head]) -> Links:
    links, baseline = Links(), flow.probe_with(zeroing(layers))
    for layer in layers:
        perturbations, outputs = _perturb(flow, layer, layers)
        for head in heads:
            response = head.location(outputs) - head.location(baseline)
            if link := _match(head, perturbations, response, head.identify, is_scale=False):
                links.locations.setdefault(layer, link)
            elif _ends_in_activation(layer, perturbations, response, head):
                raise ValueError(
                    f"I-BLM cannot regress through the activation of the layer {layer.name!r}"
                    ": it must give the logits or means themselves. Remove it, or freeze the layer "
                    f"during I-BLM. Received: activation={layer.activation!r}"
                )
            if head.has_raw_scales and layer.use_bias:
                response = head.raw_scales(outputs) - head.raw_scales(baseline)
                if link := _match(head, perturbations, response, np.asarray, is_scale=True):
                    links.scales.setdefault(layer, link)
    fitted = {link.head.index for link in links.locations.values()}
    links.scales = {k: link for k, link in links.scales.items() if link.head.index in fitted}
    for other in keras_internals.all_layers(flow.model):
        if (
            isinstance(other, LearnedScale)
            and other.trainable
            and other.built
            and not carries_kl(other.raw_scale)
        ):
            with keras.StatelessScope([(other.raw_scale, other.raw_scale + 1)]):
                outputs = flow.probe_with(zeroing(layers))
            for head in (head for head in heads if head.has_raw_scales):
                if np.allclose(head.raw_scales(outputs) - head.raw_scales(baseline), 1, _TOLERANCE):
                    links.learned_scales[head.index] = other
    return links


def _perturb(flow: Flow, layer: MeanFieldLayer, layers: list[MeanFieldLayer]) -> Any:
    """Random outputs `[examples, positions, units]` for the layer, and the model's with them."""
    rng, half = np.random.default_rng(0), flow.probe_size // 2
    draws = [rng.standard_normal((half, *shape), np.float32) for shape in flow.shapes[layer]]
    calls = [np.concatenate([draw, -draw]) for draw in draws]  # Both signs, to expose a ReLU.
    outputs = flow.probe_with(
        lambda other, i: calls[i] if other is layer else zeroing(layers)(other, i)
    )
    if layer.kernel.ndim > 2 and len(calls) > 1:
        return None, outputs
    return np.concatenate([c.reshape(len(c), -1, c.shape[-1]) for c in calls], axis=1), outputs


def _match(
    head: Head,
    perturbations: Any,
    response: np.ndarray,
    identify: Callable[..., Any],
    *,
    is_scale: bool,
) -> Link | None:
    """The link under which the head's response is proportional to the perturbations, if any."""
    if perturbations is None or not response.any() or not np.isfinite(response).all():
        return None
    width, size = perturbations.shape[-1], math.prod(response.shape[1:])
    spans = [slice(0, width)]
    if head.has_raw_scales:
        spans.append(slice(width // 2, width) if is_scale else slice(0, width // 2))
    for units in spans:
        for is_pooled in (False, True):
            view = (
                perturbations[..., units].mean(axis=1, keepdims=True)
                if is_pooled
                else perturbations[..., units]
            )
            if view[0].size != size:
                continue
            positions, count = view.shape[1:]
            places = np.arange(size)
            for layout in (places.reshape(positions, count), places.reshape(count, positions).T):
                link = Link(head, units, layout, is_pooled, np.ones(count))
                expected = np.empty((len(view), size))
                expected[:, layout] = view
                expected = link.arrange(identify(expected.reshape(response.shape)))
                if (
                    gain := _gain(expected, link.arrange(response), head.is_classifier)
                ) is not None:
                    return dataclasses.replace(link, gain=gain)
    return None


def _ends_in_activation(
    layer: MeanFieldLayer, perturbations: Any, response: np.ndarray, head: Head
) -> bool:
    """Whether the head is the layer's own outputs, after an activation that nothing undoes."""
    if (
        perturbations is None
        or perturbations.size != response.size
        or layer.activation is keras.activations.linear
    ):
        return False
    activated = np.asarray(
        layer.activation(perturbations) - layer.activation(0 * perturbations)
    ).reshape(response.shape)
    return bool(response.any()) and np.allclose(head.identify(activated), response, atol=_TOLERANCE)


def _gain(expected: np.ndarray, found: np.ndarray, is_shared: bool) -> np.ndarray | None:
    """The factor of each unit, if `found` is proportional to `expected`."""
    gain = (expected * found).sum(axis=(0, 1)) / np.square(expected).sum(axis=(0, 1))
    gain = np.full_like(gain, gain.mean()) if is_shared else gain
    error, signal = (np.square(a).sum(axis=(0, 1)) for a in (found - gain * expected, found))
    if not (error < _TOLERANCE**2 * signal).all():
        return None
    return np.where(np.abs(gain - 1) < _TOLERANCE / 4, 1.0, gain)
