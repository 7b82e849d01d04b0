"""I-BLM for an output layer: the regression of each target on all the examples, with its prior."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl.initializers import _regression
from tfp_bdl.initializers._flow import Flow
from tfp_bdl.initializers._heads import Link, Links, dirichlet, zeroing
from tfp_bdl.initializers._regression import Fit, IBLMSettings, SharedRows
from tfp_bdl.layers import MeanFieldLayer, gaussians_of, raw_scale_of
from tfp_bdl.priors import nearest_normal

_ROWS_PER_FEATURE = 4


class RegressionRows(NamedTuple):
    """A regression's rows. The last three are `[rows, units]`."""

    rows: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray  # What the rest of the model adds to the layer's outputs.
    noise: np.ndarray


def fit(
    flow: Flow,
    layer: MeanFieldLayer,
    links: Links,
    pending: list[MeanFieldLayer],
    *,
    settings: IBLMSettings,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sets the layer, and returns each unit's noise variance.

    `pending` are the output layers that are not set yet, this one among them. Their outputs are
    taken as zero, so that what remains of a head is the regression's offset.
    """
    link, width = links.locations[layer], layer.kernel.shape[-1]
    alpha, count = settings.alpha, settings.batch_size if settings.literal else len(flow.examples)
    table, repeats = _tabulate(flow, layer, link, pending, count, rng)
    is_learned = link.head.index in links.learned_scales or any(
        other.head is link.head for other in links.scales.values()
    )
    size = _regression.fan_in(layer)
    centre, prior_scales = _normal_prior(layer)
    if settings.literal:
        centre, prior_scales, repeats = 0 * centre, np.full_like(prior_scales, size**-0.5), 1.0
    elif len(table.rows) < _ROWS_PER_FEATURE * size:
        # Each row is weighted up to stand for several of the training set's. With so few rows per
        # feature, that would overwhelm the prior and overfit them.
        repeats = min(repeats, 1.0)
    mean, variance = (
        np.zeros((len(centre), width)),
        np.full((len(centre), width), 1e-4 / size),
    )
    noise, least = np.ones(link.units.stop), link.head.least_noise(link.units.stop)
    # The regressions are of the weights' distances from the prior's centre.
    all_offsets = table.offsets + _outputs_at(centre, layer, link, table.rows)
    for units, x, prior_scale in _regressions(layer, link, table.rows, prior_scales):
        targets, offsets, gain = table.targets[:, units], all_offsets[:, units], link.gain[units]
        if link.head.is_classifier:
            is_binary = isinstance(link.head.likelihood, likelihoods.Bernoulli)
            solve = _binary if is_binary else _one_hot
            found = solve(x * gain[0], prior_scale, repeats, targets, offsets, alpha)
        else:
            is_known = link.head.gives_noise and not is_learned
            known = (
                table.noise[:, units].mean(axis=0, dtype=np.float64) / gain**2 if is_known else None
            )
            found, used = SharedRows(x, prior_scale, repeats).with_noise(
                (targets - offsets) / gain, known, least[units] / gain**2
            )
            noise[units] = used * gain**2
        mean[:, units], variance[:, units] = centre[:, units] + found.mean, found.variance
    _regression.assign(layer, Fit(mean, variance))
    return noise


def set_noise(links: Links, link: Link, noise_variance: np.ndarray) -> None:
    """Starts the head's raw scales at the noise that the regression found."""
    raw = raw_scale_of(link.head.learned_part(noise_variance))

    def spread_over(count: int) -> np.ndarray:
        return (
            raw.reshape(-1, count).mean(axis=0) if raw.size % count == 0 else np.resize(raw, count)
        )

    if (learned := links.learned_scales.get(link.head.index)) is not None:
        learned.raw_scale.assign(spread_over(learned.raw_scale.shape[0]))
    for layer, own in links.scales.items():
        if own.head is link.head:
            # A zero kernel gives every input the same noise scale, which the bias sets. Both get
            # small posterior scales, so that the draws agree on it.
            small = raw_scale_of(0.01 / math.sqrt(_regression.fan_in(layer)))
            starts = (0.0, small, spread_over(own.gain.size) / own.gain, small)
            variables = (*gaussians_of(layer)["kernel"][:2], *gaussians_of(layer)["bias"][:2])
            for variable, start in zip(variables, starts, strict=True):
                values = variable.numpy()
                values[..., own.units] = start
                variable.assign(values)


def _one_hot(
    x: Any, prior_scale: Any, repeats: float, is_hot: Any, offsets: Any, alpha: float
) -> Fit:
    (cold, cold_noise), (hot, hot_noise) = dirichlet(0, alpha), dirichlet(1, alpha)
    y = np.where(is_hot, hot, cold) - offsets
    return SharedRows(x, prior_scale, repeats).with_two_noises(y, is_hot, cold_noise, hot_noise)


def _binary(
    x: Any, prior_scale: Any, repeats: float, labels: Any, offsets: Any, alpha: float
) -> Fit:
    """A logit is the difference of two classes' logits, which share its prior variance."""
    classes, halves = np.hstack([labels, ~labels]), np.hstack([offsets, -offsets]) / 2
    both = _one_hot(x, prior_scale / math.sqrt(2), repeats, classes, halves, alpha)
    return Fit(np.subtract(*np.hsplit(both.mean, 2)), np.add(*np.hsplit(both.variance, 2)))


def _tabulate(
    flow: Flow,
    layer: MeanFieldLayer,
    link: Link,
    pending: Any,
    count: int,
    rng: np.random.Generator,
) -> tuple[RegressionRows, float]:
    """The rows, thinned to fit in memory, and how many of the training set's each stands for."""
    count, head, (positions, units) = min(count, len(flow.examples)), link.head, link.layout.shape
    capacity = min(_regression.most_rows(layer), _regression.MOST_ELEMENTS // (4 * units))
    count = min(count, capacity)
    share, parts, total = min(1.0, capacity / (count * positions)), [], 0
    for batch in flow.batches(count):
        inputs, outputs = flow.inputs_and_outputs(layer, batch, zeroing(pending))
        offsets = head.location(outputs)
        examples, places = np.nonzero(link.arrange(head.is_scored(outputs, offsets.shape))[..., 0])
        total += len(examples)
        kept = rng.random(len(examples)) < share
        if not kept.any():
            continue
        examples, places, patches = examples[kept], places[kept], _regression.Patches(layer, inputs)
        rows = patches.pooled(examples) if link.is_pooled else patches.at(examples, places)
        noise = offsets if head.is_classifier else head.noise_variance(outputs)
        columns = (head.targets(batch.y, outputs), offsets, noise)
        parts.append((rows, *(link.arrange(values)[examples, places] for values in columns)))
    if not parts:
        raise ValueError("The targets `y` must not all be masked. Received: only padding")
    table = RegressionRows(*map(np.concatenate, zip(*parts, strict=True)))
    return table, layer.num_data / count * total / len(table.rows)


def _normal_prior(layer: MeanFieldLayer) -> np.ndarray:
    """The centres and scales of the Gaussian that stands in for it, `[2, features, units]`."""
    parts = [
        [np.broadcast_to(each, weight.mean.shape) for each in nearest_normal(weight.prior)]
        for weight in gaussians_of(layer).values()
    ]
    rows = [np.reshape(part, (2, -1, layer.kernel.shape[-1])) for part in parts]
    return np.concatenate(rows, axis=1, dtype=np.float64)


def _outputs_at(weights: np.ndarray, layer: MeanFieldLayer, link: Link, rows: np.ndarray) -> Any:
    """What the layer adds to the head with these weights, `[rows, units]`."""
    if not weights.any():
        return 0
    outputs = np.hstack([x @ weights[:, units] for units, x in _regression.by_group(layer, rows)])
    return link.head.identify(outputs[:, link.units] * link.gain)


def _regressions(
    layer: MeanFieldLayer, link: Link, rows: np.ndarray, prior_scales: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Units that are solved together, and the features and the prior's scales that they share."""
    for group, x in _regression.by_group(layer, rows):
        by_scales = collections.defaultdict(list)
        for unit in group[group < link.units.stop]:
            by_scales[prior_scales[:, unit].tobytes()].append(unit)
        for units in by_scales.values():
            yield np.array(units), x, prior_scales[:, units[0]]
