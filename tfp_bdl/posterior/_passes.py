"""Running every draw over the data, in bounded memory and in one pass over the inputs.

Inputs are gathered into chunks. Each draw is read once per chunk, and run on all its batches.
What the draws have in common, such as a frozen backbone, runs once per batch.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base import memory
from tfp_bdl._base.progress import Progress
from tfp_bdl._base.types import Inputs, Nest, Targets, Tensor, Verbose
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import head_names
from tfp_bdl._model.many_draws import Runner
from tfp_bdl.posterior._lineup import Lineup, Squad
from tfp_bdl.posterior._provenance import columns_of

CHUNK_BYTES = 128 * 2**20  # Inputs, with what it takes to score one draw's outputs.
_COPIES_TO_SCORE = 28  # Of the outputs; most are in float64.
_COPIES_TO_SUMMARISE = 2  # A summary has the shape of one draw's outputs, in float64.


class _Piece(NamedTuple):
    """A batch, or some of its rows. `cost` is in bytes."""

    rows: Rows
    cost: int
    layout: list[Any]
    ends_batch: bool


class Chunk:
    """Consecutive batches whose examples have one shape."""

    def __init__(self, lineup: Lineup, pieces: list[_Piece], progress: Progress) -> None:
        self._inputs = [(arrays.as_tensors(piece.rows.x), piece.ends_batch) for piece in pieces]
        self._lineup, self._progress = lineup, progress
        self._features_of: Any = None
        self._features: list[list[Tensor]] = []
        self.size = sum(_num_examples(piece.rows.x) for piece in pieces)
        targets = ((piece.rows.y, piece.rows.sample_weight) for piece in pieces)
        self.y, self.sample_weight = keras.tree.map_structure(arrays.join, *targets)

    def run(self, chosen: range) -> Outputs:
        """Per head, the outputs of the draws at these positions, `[draws, examples, ...]`."""
        stacked: list[np.ndarray] = []
        for squad in self._lineup.squads(self._inputs[0][0], chosen):
            (values, masks), positions = self._run_squad(squad), squad.positions
            del squad  # Before the next is read.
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

    def _run_squad(self, squad: Squad) -> Outputs:
        runners: dict[int, Any] = {}  # On JAX each length of batch has its own.
        for x, _ in self._inputs:
            if (size := _num_examples(x)) not in runners:
                runners[size] = Runner.of(squad.cohort.function, squad.stack, x)
        if self._features_of != (squad.cohort, runners):
            self._features_of, self._features = (squad.cohort, runners), []
        results = []
        for index, (x, ends_batch) in enumerate(self._inputs):
            runner = runners[_num_examples(x)]
            if index == len(self._features):
                self._features.append(runner.features(squad.stack, x))
            results.append(runner(squad.stack, x, self._features[index]))
            if ends_batch:
                self._progress.advance(len(squad.positions))
        values, masks = (zip(*parts, strict=True) for parts in zip(*results, strict=True))
        return Outputs(
            [np.concatenate(v, axis=1) for v in values], [arrays.join(*m) for m in masks]
        )


class Passes:
    """Iterates over the chunks of some data.

    Attributes:
        structure: The nest in which the model returns its outputs.
        head_names: Their names.
        bytes_per_example: The size of one draw's outputs.
    """

    def __init__(
        self,
        lineup: Lineup,
        x: Inputs,
        y: Targets,
        sample_weight: Nest = None,
        *,
        batch_size: int,
        verbose: Verbose,
    ) -> None:
        self.lineup, self.num_draws = lineup, len(lineup.draws)
        batches = streams.weighted(x, y, sample_weight, batch_size, columns_of(lineup.chains))
        first = next(batches)
        example = arrays.take(first[0], slice(1))
        self.bytes_per_example, self._feature_bytes = _probe(lineup, example)
        function = lineup.functions[0]
        self.structure = function.structure
        self.head_names = head_names(function.model, function.structure)
        self._input_bytes = max(_num_bytes(example), 1)
        self._batches = itertools.chain([first], batches)
        count = arrays.count_batches(x, batch_size)
        self._most_examples = count and count * _num_examples(first[0])
        self._progress = Progress(verbose, count and count * self.num_draws, unit="batch")

    def __iter__(self) -> Iterator[Chunk]:
        pending: list[_Piece] = []
        size = 0
        for piece in itertools.chain.from_iterable(map(self._pieces, self._batches)):
            if pending and (size + piece.cost > CHUNK_BYTES or piece.layout != pending[0].layout):
                yield Chunk(self.lineup, pending, self._progress)
                pending, size = [], 0
            pending.append(piece)
            size += piece.cost
        yield Chunk(self.lineup, pending, self._progress)
        self._progress.finish()

    def run_all(self) -> Outputs:
        """As `Chunk.run`, for all the draws and all the data."""
        self._refuse_beyond_memory(self._most_examples or 0)
        chunks, examples = [], 0
        for chunk in self:
            examples += chunk.size  # Data of unknown length is refused as soon as it is too long.
            self._refuse_beyond_memory(examples)
            chunks.append(chunk.run(range(self.num_draws)))
        if len(chunks) == 1:
            return chunks[0]
        shapes = {tuple(values.shape[2:] for values in chunk.values) for chunk in chunks}
        if len(shapes) > 1:
            raise ValueError(
                "The batches of `x` must give outputs of one shape; pad them, or use `evaluate`. "
                f"Received: {shapes}"
            )
        masks = [arrays.join(*parts) for parts in zip(*(c.masks for c in chunks), strict=True)]
        return Outputs(_drained(chunks, examples), masks)

    def _refuse_beyond_memory(self, examples: int) -> None:
        needed = (self.num_draws + _COPIES_TO_SUMMARISE) * examples * self.bytes_per_example
        if needed > memory.total() / 2:
            raise MemoryError(
                f"The outputs of {self.num_draws} draws on `x` take {needed / 1e9:.1f} GB, more "
                "than half of the memory. Predict on part of `x`, or use `evaluate`, which streams."
            )

    def _pieces(self, batch: Rows) -> Iterator[_Piece]:
        """The batch, in as few parts as fit in a chunk."""
        size = _num_examples(batch[0])
        # Outputs may grow with the inputs, where the batches' lengths vary.
        growth = max(_num_bytes(batch[0]) / size / self._input_bytes, 1)
        made = _COPIES_TO_SCORE * self.bytes_per_example + self._feature_bytes
        each = int(_num_bytes(batch) / size + made * growth)
        rows = max(CHUNK_BYTES // max(each, 1), 1)
        for start in range(0, size, rows):
            part = arrays.take(batch, slice(start, start + rows))
            is_last = start + rows >= size
            yield _Piece(part, each * _num_examples(part.x), _layout(part), is_last)


def _probe(lineup: Lineup, example: Nest) -> tuple[int, int]:
    """The bytes of one draw's outputs for an example, and of the features that the draws share."""
    key = repr(_layout(example))
    if key not in lineup.probes:
        x = arrays.as_tensors(example)
        cohort, _, stack = next(lineup.squads(x, range(1)))
        runner = Runner.of(cohort.function, stack, x)
        if (sizes := runner.bytes_per_example()) is None:
            features = runner.features(stack, x)
            sizes = _num_bytes(runner(stack, x, features).values), _num_bytes(features)
        lineup.probes[key] = sizes
    return lineup.probes[key]


def _drained(chunks: list[Outputs], examples: int) -> list[np.ndarray]:
    """Each head's values end to end. A chunk is freed once it is copied, so none is held twice."""
    joined = [np.empty((len(v), examples, *v.shape[2:]), v.dtype) for v in chunks[0].values]
    while chunks:
        values = chunks.pop().values
        end, examples = examples, examples - values[0].shape[1]
        for target, value in zip(joined, values, strict=True):
            target[:, examples:end] = value
    return joined


def _num_examples(x: Nest) -> int:
    return len(arrays.leaves(x)[0])


def _num_bytes(nest: Nest) -> int:
    return sum(np.asarray(array).nbytes for array in arrays.leaves(nest))


def _layout(nest: Nest) -> list[Any]:
    """What the examples of two batches must agree in, to run through one trace."""
    return [(a.shape[1:], a.dtype.kind in "OSU" or a.dtype) for a in arrays.leaves(nest)]
