"""The regressions with which I-BLM starts one layer.

Each unit of a hidden layer regresses one target on a batch of its own. Each unit of an output layer
regresses its own target on all the examples, with the layer's prior and the likelihood's noise.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._base import Verbose, check_verbose, checks
from tfp_bdl._model import check_likelihood
from tfp_bdl.initializers import _layers, _regression
from tfp_bdl.initializers._flow import Flow
from tfp_bdl.initializers._heads import Head, Link, Links, zeroing
from tfp_bdl.initializers._regression import Fit, SharedRows
from tfp_bdl.layers import MeanFieldLinear, gaussians_of, raw_scale_of
from tfp_bdl.priors import nearest_normal

_MOST_ELEMENTS = 2**26  # The limit on the rows that are held for one layer.
_FEWEST_ROWS_PER_FEATURE = 4
# Neighbouring pixels are nearly collinear, so least squares fits a filter mostly to the noise in
# their differences, and rescaling then magnifies it. This ridge was chosen on held-out CIFAR-10.
_RIDGE_OF_FILTERS = 0.1


@dataclasses.dataclass
class IBLMSettings:
    """The checked keywords of `iblm`, which describes them."""

    likelihood: likelihoods.Likelihoods
    batch_size: int
    pool_size: int
    max_examples: int | None
    alpha: float
    noise_variance: float
    rescale_filters: bool
    literal: bool
    seed: int | None
    verbose: Verbose

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        """Reads them from the `locals()` of a function that takes them all."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        check_likelihood(self.likelihood)
        self.batch_size = checks.integer("batch_size", self.batch_size, minimum=2)
        self.pool_size = max(checks.integer("pool_size", self.pool_size), self.batch_size)
        self.max_examples = checks.optional_integer("max_examples", self.max_examples)
        self.alpha = checks.positive("alpha", self.alpha)
        self.noise_variance = checks.positive("noise_variance", self.noise_variance)
        self.seed = checks.seed(self.seed)
        check_verbose(self.verbose)


class _OutputRows(NamedTuple):
    """The data of an output layer's regression. All but `rows` are `[rows, units]`."""

    rows: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray  # What the rest of the model adds to the layer's outputs.
    noise: np.ndarray


@dataclasses.dataclass(frozen=True)
class LayerRegressions:
    """Starts a model's layers one at a time, in the order in which the data reaches them."""

    flow: Flow
    heads: list[Head]
    links: Links
    settings: IBLMSettings
    rng: np.random.Generator

    def start_hidden(self, layer: MeanFieldLinear) -> None:
        settings, fan_in = self.settings, _layers.fan_in(layer)
        rows, targets, is_label, positions = self._hidden_rows(layer)
        size = min(settings.batch_size, len(rows))
        # Batches are drawn with replacement, so that the units differ even if the pool is small.
        batches = self.rng.integers(len(rows), size=(targets.shape[1], size))
        y, noise = _hidden_targets(targets, is_label, settings)
        y, noise = (np.take_along_axis(array.T, batches, axis=1) for array in (y, noise))
        if not settings.literal:
            y = (y - y.mean(axis=1, keepdims=True)) * self.rng.choice([-1, 1], (len(y), 1))
        # A unit sees `size` patches. Each is weighted up, so that together they count as much as
        # all the patches of `batch_size` examples would.
        w = positions * min(settings.batch_size, len(self.flow.examples)) / size / noise
        rescales = (
            _layers.is_convolution(layer) and settings.rescale_filters and not settings.literal
        )
        fits, ridge = [], _RIDGE_OF_FILTERS if rescales else 0.0
        for units, x in _layers.by_group(layer, rows):
            found = _regression.on_own_batches(x, batches[units], y[units], w[units], fan_in, ridge)
            if rescales:
                # One patch explains little of its image's target, so the fitted means are small,
                # and the activations would shrink with each layer. Scale them to variance 1.
                spread = (x @ found.mean).std(axis=0)
                found = Fit(found.mean / np.where(spread > 1e-6, spread, 1), found.variance)
            fits.append(found)
        mean, variance = (np.concatenate(parts, axis=1) for parts in zip(*fits, strict=True))
        # A constant target gives a unit means of zero, from which training could not move it. Such
        # a unit keeps its random initial means.
        is_constant = np.abs(y).max(axis=1) < 1e-6
        mean[:fan_in, is_constant] = layer.kernel.numpy().reshape(fan_in, -1)[:, is_constant]
        _assign(layer, mean, variance)

    def start_output(self, layer: MeanFieldLinear, pending: list[MeanFieldLinear]) -> np.ndarray:
        """Sets the layer, and returns each unit's noise variance.

        `pending` are the output layers that are not set yet, this one among them. Their outputs are
        replaced by zero, so that what remains of a head is the regression's offset.
        """
        link, fan_in = self.links.locations[layer], _layers.fan_in(layer)
        table, repeats = self._output_rows(layer, link, pending)
        centre, prior_scales = _normal_prior(layer)
        if self.settings.literal:
            centre, prior_scales, repeats = 0 * centre, np.full_like(centre, fan_in**-0.5), 1.0
        elif len(table.rows) < _FEWEST_ROWS_PER_FEATURE * fan_in:
            # Each row is weighted up to stand for several of the training set's. With so few rows
            # per feature, that would overwhelm the prior and overfit them.
            repeats = min(repeats, 1.0)
        mean, variance = np.zeros_like(centre), np.full_like(centre, 1e-4 / fan_in)
        noise, least = np.ones(link.units.stop), link.head.least_noise(link.units.stop)
        # The regressions find the weights' distances from the prior's centre.
        all_offsets = table.offsets + _outputs_at(centre, layer, link, table.rows)
        for units, x, prior_scale in _groups_by_prior(layer, link, table.rows, prior_scales):
            y, offsets, gain = table.targets[:, units], all_offsets[:, units], link.gain[units]
            if link.head.is_classifier:
                is_binary = isinstance(link.head.likelihood, likelihoods.Bernoulli)
                solve = _fit_binary if is_binary else _fit_one_hot
                found = solve(x * gain[0], prior_scale, repeats, y, offsets, self.settings.alpha)
            else:
                known = None
                if link.head.has_known_noise and not self.links.learns_noise(link.head):
                    known = table.noise[:, units].mean(axis=0, dtype=np.float64) / gain**2
                found, used = SharedRows(x, prior_scale, repeats).with_noise(
                    (y - offsets) / gain, known, least[units] / gain**2
                )
                noise[units] = used * gain**2
            mean[:, units], variance[:, units] = centre[:, units] + found.mean, found.variance
        _assign(layer, mean, variance)
        return noise

    def start_noise(self, head: Head, noise_variance: np.ndarray) -> None:
        """Starts the head's raw scales at the noise that its output layer's regression found."""
        raw = raw_scale_of(head.scale_above_floor(noise_variance))

        def resized(count: int) -> np.ndarray:
            return np.resize(raw, count) if raw.size % count else raw.reshape(-1, count).mean(0)

        if (learned := self.links.learned_scales.get(head.index)) is not None:
            learned.raw_scale.assign(resized(learned.raw_scale.shape[0]))
        for layer, link in self.links.scales.items():
            if link.head is head:
                # A zero kernel gives every input the same noise scale, which the bias sets. Both
                # get small posterior scales, so that the draws agree on the noise.
                small = raw_scale_of(0.01 / math.sqrt(_layers.fan_in(layer)))
                starts = (0.0, small, resized(link.gain.size) / link.gain, small)
                variables = (*gaussians_of(layer)["kernel"][:2], *gaussians_of(layer)["bias"][:2])
                for variable, start in zip(variables, starts, strict=True):
                    values = variable.numpy()
                    values[..., link.units] = start
                    variable.assign(values)

    def _hidden_rows(self, layer: MeanFieldLinear) -> tuple[Any, Any, np.ndarray, int]:
        """The pool of rows from which a hidden layer's units draw their batches.

        Returns:
            The rows; their targets, `[rows, units]`; whether each unit's target is a class label;
                and the layer's number of positions per example.
        """
        calls = self.flow.shapes[layer][: 1 if _layers.is_convolution(layer) else None]
        positions = sum(math.prod(shape[:-1]) for shape in calls)
        wanted = min(self.settings.pool_size, _most_rows(layer))
        # The patches of one example are correlated, so take a few from each of many examples.
        count = max(self.settings.batch_size, wanted // positions)
        count = min(count, wanted, len(self.flow.examples))
        per_example = min(positions, wanted // count)
        parts, columns = [], None
        for batch in self.flow.batches(count):
            inputs, outputs = self.flow.inputs_and_layout(layer, batch)
            patches = _layers.Patches(layer, inputs)
            examples = np.repeat(np.arange(len(inputs)), per_example)
            if per_example == positions:
                places = np.arange(len(examples)) % positions
            else:
                places = self.rng.integers(positions, size=len(examples))
            targets, masks = [], []
            for head in self.heads:
                values = head.targets(batch.y, outputs)
                is_scored = head.is_scored(outputs, values.shape)
                targets.append(_at_patches(values, patches.grid, examples, places))
                masks.append(_at_patches(is_scored, patches.grid, examples, places))
            if not (kept := np.hstack(masks).any(axis=1)).any():
                continue
            widths = [each.shape[-1] for each in targets]
            if columns is None:  # Each unit gets a random column, and all are used equally often.
                shuffled = self.rng.permutation(sum(widths))
                columns = self.rng.permutation(np.resize(shuffled, layer.kernel.shape[-1]))
            rows = patches.at(examples[kept], places[kept])
            parts.append((rows, np.hstack(targets)[np.ix_(kept, columns)]))
        rows, chosen = _concatenated(parts)
        is_label = np.repeat([head.is_classifier for head in self.heads], widths)
        return rows, chosen, is_label[columns], positions

    def _output_rows(
        self, layer: MeanFieldLinear, link: Link, pending: list[MeanFieldLinear]
    ) -> tuple[_OutputRows, float]:
        """The rows, thinned to fit in memory, and how many training rows each stands for."""
        head, (positions, units) = link.head, link.layout.shape
        capacity = min(_most_rows(layer), _MOST_ELEMENTS // (4 * units))
        count = min(len(self.flow.examples), capacity)
        if self.settings.literal:
            count = min(count, self.settings.batch_size)
        share, parts, total = min(1.0, capacity / (count * positions)), [], 0
        for batch in self.flow.batches(count):
            inputs, outputs = self.flow.inputs_and_outputs(layer, batch, zeroing(pending))
            offsets = head.location(outputs)
            is_scored = link.arrange(head.is_scored(outputs, offsets.shape))
            examples, places = np.nonzero(is_scored[..., 0])
            total += len(examples)
            if not (kept := self.rng.random(len(examples)) < share).any():
                continue
            examples, places, patches = examples[kept], places[kept], _layers.Patches(layer, inputs)
            rows = patches.pooled(examples) if link.is_pooled else patches.at(examples, places)
            noise = offsets if head.is_classifier else head.noise_variance(outputs)
            columns = (head.targets(batch.y, outputs), offsets, noise)
            parts.append((rows, *(link.arrange(values)[examples, places] for values in columns)))
        table = _OutputRows(*_concatenated(parts))
        return table, layer.num_data / count * total / len(table.rows)


def _most_rows(layer: MeanFieldLinear) -> int:
    return max(1, _MOST_ELEMENTS // (_layers.fan_in(layer) * layer.groups))


def _concatenated(parts: list[Any]) -> list[np.ndarray]:
    """Joins each batch's tuple of arrays."""
    if not parts:
        raise ValueError("The targets `y` must not all be masked. Received: only padding")
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _assign(layer: MeanFieldLinear, mean: np.ndarray, variance: np.ndarray) -> None:
    size = _layers.fan_in(layer)
    _layers.assign(layer, "kernel", mean[:size], variance[:size])
    if layer.use_bias:
        _layers.assign(layer, "bias", mean[size], variance[size])


def _at_patches(values: np.ndarray, grid: tuple[int, ...], examples: Any, places: Any) -> Any:
    """Each patch's values: those of the nearest pixel or step, or else all of its example's."""
    if not grid or values.ndim != len(grid) + 2:
        return values.reshape(len(values), -1)[examples]
    axes = zip(np.unravel_index(places, grid), grid, values.shape[1:-1], strict=True)
    return values[(examples, *((2 * index + 1) * to // (2 * of) for index, of, to in axes))]


def _dirichlet(indicator: float, alpha: float) -> tuple[float, float]:
    """The regression target and noise variance of a one-hot entry (Milios et al. 2018).

    >>> [round(value, 4) for value in (*_dirichlet(1, 0.01), *_dirichlet(0, 0.01))]
    [-0.3341, 0.6882, -6.9127, 4.6151]
    """
    variance = math.log1p(1 / (indicator + alpha))
    return math.log(indicator + alpha) - variance / 2, variance


def _hidden_targets(targets: np.ndarray, is_label: np.ndarray, settings: IBLMSettings) -> Any:
    """The values on which hidden units regress, and their noise variances."""
    (cold, cold_noise), (hot, hot_noise) = (_dirichlet(value, settings.alpha) for value in (0, 1))
    values = targets.astype(np.float64)
    if not settings.literal:  # The default noise suits standardised targets.
        spread = np.where(np.ptp(values, axis=0), values.std(axis=0), 1)
        values = (values - values.mean(axis=0)) / spread
    y = np.where(is_label, np.where(targets, hot, cold), values)
    return y, np.where(is_label, np.where(targets, hot_noise, cold_noise), settings.noise_variance)


def _fit_one_hot(
    x: Any, prior_scale: Any, repeats: float, is_hot: Any, offsets: Any, alpha: float
) -> Fit:
    (cold, cold_noise), (hot, hot_noise) = _dirichlet(0, alpha), _dirichlet(1, alpha)
    y = np.where(is_hot, hot, cold) - offsets
    return SharedRows(x, prior_scale, repeats).with_two_noises(y, is_hot, cold_noise, hot_noise)


def _fit_binary(
    x: Any, prior_scale: Any, repeats: float, labels: Any, offsets: Any, alpha: float
) -> Fit:
    """A logit is the difference of two classes' logits, which share its prior variance."""
    classes, halves = np.hstack([labels, ~labels]), np.hstack([offsets, -offsets]) / 2
    both = _fit_one_hot(x, prior_scale / math.sqrt(2), repeats, classes, halves, alpha)
    return Fit(np.subtract(*np.hsplit(both.mean, 2)), np.add(*np.hsplit(both.variance, 2)))


def _normal_prior(layer: MeanFieldLinear) -> np.ndarray:
    """The centres and scales of the Gaussian nearest to the prior, `[2, features, units]`."""
    parts = [
        [np.broadcast_to(each, weight.mean.shape) for each in nearest_normal(weight.prior)]
        for weight in gaussians_of(layer).values()
    ]
    rows = [np.reshape(part, (2, -1, layer.kernel.shape[-1])) for part in parts]
    return np.concatenate(rows, axis=1, dtype=np.float64)


def _outputs_at(weights: np.ndarray, layer: MeanFieldLinear, link: Link, rows: np.ndarray) -> Any:
    """What the layer adds to the head with these weights, `[rows, units]`."""
    if not weights.any():
        return 0
    outputs = np.hstack([x @ weights[:, units] for units, x in _layers.by_group(layer, rows)])
    return link.head.centred(outputs[:, link.units] * link.gain)


def _groups_by_prior(
    layer: MeanFieldLinear, link: Link, rows: np.ndarray, prior_scales: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Units that are solved together, with the features and the prior's scales that they share."""
    for group, x in _layers.by_group(layer, rows):
        by_scales = collections.defaultdict(list)
        for unit in group[group < link.units.stop]:
            by_scales[prior_scales[:, unit].tobytes()].append(unit)
        for units in by_scales.values():
            yield np.array(units), x, prior_scales[:, units[0]]
