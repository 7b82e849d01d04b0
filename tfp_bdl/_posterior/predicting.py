"""Predicting with every draw, in bounded memory and in one pass over the inputs.

Inputs are gathered into chunks. Each draw is read once per chunk, and run on all its batches.
What the draws have in common, such as a frozen backbone, runs once per batch. An accelerator is
given each stack's work before the outputs of the last are fetched, so that it never waits.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import compiling, devices
from tfp_bdl._base import Inputs, Nest, Progress, Targets, Tensor, Verbose, checks, sizes
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._model import Outputs, head_names, keys_of_mixture, per_head
from tfp_bdl._posterior.running import Runner
from tfp_bdl._store import DrawGroup, Draws, Stack
from tfp_bdl.likelihoods import (
    Likelihoods,
    ModelPrediction,
    Prediction,
    check_last_layer,
    look_like_probabilities,
)

BATCH_SIZE = 256
CHUNK_BYTES = 128 * 2**20  # The inputs, and the memory that scoring one draw's outputs takes.
_DEVICE_OUTPUT_BYTES = 2**28  # The outputs of one stack on an accelerator; at least one draw's.
# The activations of a batch's padding that take a small part of a compilation's time.
_CHEAP_WORK, _CHEAP_WORK_ON_ACCELERATOR = 2**22, 2**29
_COPIES_TO_SCORE = 28  # Scoring makes this many copies of the outputs, mostly in float64.
_COPIES_TO_SUMMARISE = 2  # A summary has the shape of one draw's outputs, in float64.
_CANNOT_SPLIT = (
    "A batch of `x` is too large to run whole, and cannot be split, since the model does not give "
    "a row for each of its rows. Make the batches smaller."
)


class _Piece(NamedTuple):
    """A batch, or some of its rows. `cost` is its share of `CHUNK_BYTES`."""

    rows: Rows
    cost: int
    layout: list[Any]
    ends_batch: bool
    is_joined: bool


class _Measures(NamedTuple):
    """For one example, the bytes of a draw's outputs and of the features, and a draw's work."""

    outputs: int
    features: int
    work: float


class _Running(NamedTuple):
    """The outputs of a stack for each piece, which a device may still be computing."""

    positions: list[int]
    results: list[Outputs]


class Passes:
    """Runs a posterior's draws over some data. Iterating gives the data's chunks, once.

    Attributes:
        structure: The nest in which the model returns its outputs.
        head_names: The names of those outputs.
        likelihoods: Each head's likelihood, or None where it is not scored.
        bytes_per_example: The size of one draw's outputs.
        kept_per_example: The bytes that the caller keeps for each example of a chunk. They count
            towards the chunk's size, if they are set before iterating.
        has_noise: Whether a model draws noise of its own in inference.
        noises: For `Chunk.run`, an entry for each time that the draws are in the mixture. There is
            one entry, None, unless the model has noise and `mixes_noise` is given.
        batches: If the model has noise, a copy of the batches that `run_all` has run.
    """

    def __init__(
        self,
        draws: Draws,
        likelihood: Likelihoods,
        x: Inputs,
        y: Targets = None,
        sample_weight: Nest = None,
        *,
        batch_size: int,
        verbose: Verbose,
        mixes_noise: bool = False,
    ) -> None:
        self.draws = draws
        raw = streams.weighted(x, y, sample_weight, batch_size, draws.columns)
        batches = map(draws.preprocessed, raw)
        first = next(batches)
        example, self._is_joined = streams.first_examples(first, 1), streams.is_joined(first)
        self.bytes_per_example, self._feature_bytes, self._work = _measure(draws, example)
        self._batch_size, self._chunk_bytes = (
            batch_size,
            sizes.within(CHUNK_BYTES, devices.free_bytes()),
        )
        self.kept_per_example = 0
        function = draws.functions[0]
        self.structure = function.structure
        self.head_names = head_names(function.model, function.structure)
        self.likelihoods = per_head(likelihood, self.head_names)
        self._check_last_layers()
        self.has_noise = any(each.has_noise for each in draws.functions)
        self.noises: Any = [None]
        if self.has_noise and mixes_noise:
            self.noises = keys_of_mixture(range(len(draws)), len(draws))
        self.batches: list[Rows] = []
        self._input_bytes = max(_num_bytes(example.x) / _size(example), 1)
        self._batches = itertools.chain([first], batches)
        count, self._components = arrays.count_batches(x, batch_size), len(draws) * len(self.noises)
        self._most_examples = (count or 0) * _size(first)
        self._progress = Progress(verbose, count and count * self._components, unit="batch")

    def __iter__(self) -> Iterator["Chunk"]:
        pending: list[_Piece] = []
        size, usual = 0, None
        for piece in itertools.chain.from_iterable(map(self._pieces, self._batches)):
            if pending:
                usual = usual or _size(pending[0].rows)
                if size + piece.cost > self._chunk_bytes or piece.layout != pending[0].layout:
                    yield self._chunk(pending, usual)
                    pending, size = [], 0
            pending.append(piece)
            size += piece.cost
        yield self._chunk(pending, usual)
        self._progress.finish()

    def run_all(self) -> Outputs:
        """The outputs of all the draws for all the data, under each of `noises` in turn."""
        memory = checks.total_memory()
        self._refuse_beyond(memory, self._most_examples)
        chunks, examples = [], 0
        for chunk in self:
            examples += chunk.size  # Data of unknown length is refused as soon as it is too long.
            self._refuse_beyond(memory, examples)
            chunks.append(self._run_mixture(chunk))
            if self.has_noise:
                self.batches += [arrays.copy(piece.rows) for piece in chunk.pieces]
        if len(chunks) == 1:
            return chunks[0]
        shapes = {tuple(values.shape[2:] for values in chunk.values) for chunk in chunks}
        if len(shapes) > 1:
            raise ValueError(
                "The batches of `x` must give outputs of one shape; pad them, or use `evaluate`. "
                f"Received: {shapes}"
            )
        masks = [arrays.join(*parts) for parts in zip(*(c.masks for c in chunks), strict=True)]
        return Outputs(_concatenated(chunks), masks)

    def predictions(self, outputs: Outputs, weights: np.ndarray) -> list[Prediction | None]:
        """Each scored head's prediction, from some draws' outputs and their shares."""
        self._check_last_layers()  # Some chains have been traced only since the first check.
        found: list[Prediction | None] = []
        heads = zip(self.likelihoods, *outputs, strict=True)
        for head, (likelihood, values, mask) in enumerate(heads):
            if likelihood is None:
                found.append(None)
                continue
            if getattr(likelihood, "from_logits", False):
                check_last_layer(likelihood, is_probability=look_like_probabilities(values[0]))
            options = {"weights": weights, "mask": mask, **self.facts_of(head)}
            found.append(ModelPrediction(values, likelihood, **options))
        return found

    def facts_of(self, head: int) -> dict[str, Any]:
        """The arguments of `ModelPrediction` that describe a head."""
        places = "y", f"y[{self.head_names[head]!r}]", f"y[{head}]"
        labels = next(filter(None, map(self.draws.columns.get, places)), None)
        lost = (each.masks_lost_in[head] for each in self.draws.functions if each.masks_lost_in)
        return {
            "columns": {"y": labels} if labels else {},
            "mask_lost_in": next(filter(None, lost), None),
        }

    def _check_last_layers(self) -> None:
        for function in self.draws.functions:
            pairs = zip(self.likelihoods, function.is_probability, strict=False)
            for likelihood, is_probability in pairs:
                if likelihood is not None:
                    check_last_layer(likelihood, is_probability=is_probability)

    def _chunk(self, pieces: list[_Piece], usual: int | None) -> "Chunk":
        """`usual` is the size of the data's first piece, if there are several."""
        functions, lengths = self.draws.functions, [_size(piece.rows) for piece in pieces]
        may_pad = not pieces[0].is_joined and any(each.compiles_each_size for each in functions)
        if may_pad and all(each.takes_padding for each in functions):
            lengths = [self._padded(length, usual) for length in lengths]
        return Chunk(self.draws, pieces, lengths, self.bytes_per_example, self._progress)

    def _padded(self, length: int, usual: int | None) -> int:
        """The commonest size that takes little more work, or else at most an eighth more."""
        cheap = _CHEAP_WORK_ON_ACCELERATOR if compiling.has_accelerator() else _CHEAP_WORK
        most = max(length + cheap / max(self._work * len(self.draws), 1), sizes.rounded_up(length))
        limit = next((n for n in (usual, self._batch_size) if n and n >= length), most)
        rounded = (min(sizes.rounded_up(length, n), limit) for n in (1, 2, 4, sizes.FINEST_STEPS))
        return int(next(n for n in (usual or 0, *rounded) if length <= n <= most))

    def _run_mixture(self, chunk: "Chunk") -> Outputs:
        each = [chunk.run(range(len(self.draws)), noise) for noise in self.noises]
        if len(each) == 1:
            return each[0]
        values = zip(*(outputs.values for outputs in each), strict=True)
        return Outputs(list(map(np.concatenate, values)), each[0].masks)

    def _refuse_beyond(self, memory: float, examples: int) -> None:
        count = self._components
        needed = (count + _COPIES_TO_SUMMARISE) * examples * self.bytes_per_example
        if needed > memory / 2:
            raise MemoryError(
                f"The outputs of {count} draws on `x` take {needed / 1e9:.1f} GB, more "
                "than half of the memory. Predict on part of `x`, or use `evaluate`, which streams."
            )

    def _pieces(self, batch: Rows) -> Iterator[_Piece]:
        """The batch, split to fit in a chunk. Once any batch is a joined one, none is split."""
        self._is_joined |= streams.is_joined(batch)
        size = _size(batch)
        # Where the lengths of sequences vary, the outputs may grow with the inputs.
        growth = max(_num_bytes(batch.x) / size / self._input_bytes, 1)
        made = _COPIES_TO_SCORE * self.bytes_per_example + self._feature_bytes
        made += self.kept_per_example
        each = int(_num_bytes(batch) / size + made * growth)
        rows = size if self._is_joined else max(self._chunk_bytes // max(each, 1), 1)
        for start in range(0, size, rows):
            part = batch if self._is_joined else arrays.take(batch, slice(start, start + rows))
            layout = [self._is_joined, *_layout(part)]
            yield _Piece(part, each * _size(part), layout, start + rows >= size, self._is_joined)


class Chunk:
    """Consecutive batches whose examples have one shape.

    Each runs padded to its entry in `lengths`, with repeats of its last row.
    """

    def __init__(
        self,
        draws: Draws,
        pieces: list[_Piece],
        lengths: Sequence[int],
        bytes_per_example: int,
        progress: Progress,
    ) -> None:
        self.pieces, self._draws, self._progress = pieces, draws, progress
        self._inputs = list(map(_padded_inputs, pieces, lengths))
        self._lengths = list(map(_lengths, self._inputs))
        # For each piece, the rows of its outputs that are not padding.
        pairs = zip((_size(piece.rows) for piece in pieces), lengths, strict=True)
        self._rows = [slice(own if own < padded else None) for own, padded in pairs]
        self._groups = draws.groups(self._inputs[0])
        meanings = (group.function.meaning_of_nan for group in self._groups)
        self._meaning_of_nan = next(filter(None, meanings), None)
        self._features_of: Any = None  # The group and the runners that computed `_features`.
        self._features: list[list[Tensor]] = []
        self.size = sum(streams.count_examples(piece.rows) for piece in pieces)
        self._output_bytes = max(bytes_per_example * sum(lengths), 1)
        targets = ((piece.rows.y, piece.rows.sample_weight) for piece in pieces)
        self.y, self.sample_weight = keras.tree.map_structure(arrays.join, *targets)

    def run(
        self, chosen: range, noise: np.ndarray | None = None, *, shares_noise: bool = True
    ) -> Outputs:
        """Per head, the outputs of the draws at these positions, `[draws, examples, ...]`.

        `noise` may give every draw of the posterior a key for the model's own noise. Without
        `shares_noise`, each example gets different noise from that key.
        """
        try:
            return self._gathered(chosen, self._started(chosen, noise, shares_noise))
        except Exception as error:
            if not (devices.is_out_of_memory(error) and self._draws.cache.give_way()):
                raise
        return self._gathered(chosen, self._started(chosen, noise, shares_noise))

    def draws_within(self, num_bytes: int) -> int:
        """About how many draws have outputs of this size: all, or one of a few numbers."""
        count = max(num_bytes // self._output_bytes, 1)
        if count >= len(self._draws) or not any(
            g.function.compiles_each_size for g in self._groups
        ):
            return count
        return sizes.rounded_down(count)

    def _started(
        self, chosen: range, noise: np.ndarray | None, shares_noise: bool
    ) -> Iterator[_Running]:
        """Starts each stack in turn. On an accelerator it stays one stack ahead of its caller."""
        most, ahead, started = len(chosen), int(compiling.has_accelerator()), []
        if ahead:
            most = self.draws_within(sizes.within(_DEVICE_OUTPUT_BYTES, devices.free_bytes()))
        for first in range(0, len(chosen), most):
            for group, positions, stack in Draws.stacks(self._groups, chosen[first : first + most]):
                started.append(self._start(group, positions, stack, noise, shares_noise))
                del stack  # Frees it before the next one is read.
                if len(started) > ahead:
                    yield started.pop(0)
        yield from started

    def _start(
        self,
        group: DrawGroup,
        positions: list[int],
        stack: Stack,
        noise: np.ndarray | None,
        shares_noise: bool,
    ) -> _Running:
        padded = positions + positions[-1:] * (stack.keys.shape[0] - len(positions))
        first = stack if noise is None else stack.with_noise(noise[padded])
        options = {"is_joined": self.pieces[0].is_joined, "shares_noise": shares_noise}
        # On JAX each batch size has its own runner.
        distinct = dict(zip(self._lengths, self._inputs, strict=True))
        runners = {n: Runner.of(group.function, first, x, **options) for n, x in distinct.items()}
        if self._features_of != (group, runners):
            self._features_of, self._features = (group, runners), []
        results = []
        for index, (x, piece) in enumerate(zip(self._inputs, self.pieces, strict=True)):
            runner, keyed = runners[self._lengths[index]], first
            if noise is not None and not shares_noise:
                keyed = stack.with_noise(noise[padded] + index)
            if index == len(self._features):
                self._features.append(runner.features(stack, x))
            results.append(runner(keyed, x, self._features[index]))
            if piece.ends_batch:
                self._progress.advance(len(positions))
            elif any(each.shape[1] != self._lengths[index][0] for each in results[-1].values):
                raise ValueError(_CANNOT_SPLIT)
        return _Running(positions, results)

    def _gathered(self, chosen: range, stacks: Iterator[_Running]) -> Outputs:
        stacked: list[np.ndarray] = []
        for running in stacks:
            positions, (values, masks) = running.positions, self._fetched(running)
            del running  # Frees the device's copy.
            if self._meaning_of_nan and any(np.isnan(each).any() for each in values):
                raise RuntimeError(self._meaning_of_nan)
            if len(positions) == len(chosen):
                return Outputs(values, masks)
            stacked = stacked or [np.empty((len(chosen), *v.shape[1:]), v.dtype) for v in values]
            if [v.shape[1:] for v in values] != [s.shape[1:] for s in stacked]:
                raise ValueError(
                    "The merged posteriors must give outputs of one shape. Received: "
                    f"{[s.shape[1:] for s in stacked]} and {[v.shape[1:] for v in values]}"
                )
            for target, value in zip(stacked, values, strict=True):
                target[np.subtract(positions, chosen.start)] = value
        return Outputs(stacked, masks)

    def _fetched(self, running: _Running) -> Outputs:
        """Waits for a stack's outputs, and joins them without the padding."""
        count, values, masks = len(running.positions), [], []
        for outputs, rows in zip(devices.to_host(running.results), self._rows, strict=True):
            values.append([each[:count, rows] for each in outputs.values])
            masks.append([each if each is None else each[rows] for each in outputs.masks])
        return Outputs(
            [np.concatenate(parts, axis=1) for parts in zip(*values, strict=True)],
            [arrays.join(*parts) for parts in zip(*masks, strict=True)],
        )


def require_posterior_likelihood(likelihood: Likelihoods) -> None:
    if all(leaf is None for leaf in keras.tree.flatten(likelihood)):
        raise ValueError(
            "This posterior needs a `likelihood`, since the model's loss was not one. Use "
            "`posterior.with_likelihood(tfp_bdl.likelihoods.Normal(scale))`, say, or "
            "`predict_draws` for the raw outputs."
        )


def _measure(draws: Draws, example: Rows) -> _Measures:
    is_joined = streams.is_joined(example)
    key = is_joined, repr(_layout(example.x))
    if key not in draws.measured_sizes:
        x = arrays.as_tensors(example.x)
        group = draws.groups(x)[0]
        stack = group.read([0])
        runner = Runner.of(group.function, stack, x, is_joined=is_joined)
        if is_joined or (found := runner.bytes_per_example()) is None:
            features, size = runner.features(stack, x), _size(example)
            outputs = runner(stack, x, features).values
            found = _num_bytes(outputs) // size, _num_bytes(features) // size
        draws.measured_sizes[key] = _Measures(*found, runner.work_per_example())
    return draws.measured_sizes[key]


def _padded_inputs(piece: _Piece, length: int) -> Nest:
    x, size = piece.rows.x, _size(piece.rows)
    return arrays.as_tensors(
        arrays.take(x, np.arange(length).clip(0, size - 1)) if length > size else x
    )


def _concatenated(chunks: list[Outputs]) -> list[np.ndarray]:
    """Each head's values over all the chunks. Empties `chunks`, so that nothing is held twice."""
    ends = np.sum([[each.shape[1] for each in chunk.values] for chunk in chunks], axis=0)
    pairs = zip(chunks[0].values, ends, strict=True)
    joined = [np.empty((len(first), end, *first.shape[2:]), first.dtype) for first, end in pairs]
    del pairs
    while chunks:
        for head, value in enumerate(chunks.pop().values):
            ends[head] -= value.shape[1]
            joined[head][:, ends[head] : ends[head] + value.shape[1]] = value
    return joined


def _size(batch: Rows) -> int:
    """At least 1, to divide by: a joined batch may have an empty part, such as no edges."""
    return max(streams.count_examples(batch), 1)


def _lengths(x: Nest) -> tuple[int, ...]:
    return tuple(map(len, arrays.leaves(x)))


def _num_bytes(nest: Nest) -> int:
    return sum(np.asarray(array).nbytes for array in arrays.leaves(nest))


def _layout(nest: Nest) -> list[Any]:
    """What the examples of two batches must agree in, to run through one trace."""
    return [(a.shape[1:], a.dtype.kind in "OSU" or a.dtype) for a in arrays.leaves(nest)]
