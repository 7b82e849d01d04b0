"""Running every draw over the data, in bounded memory and in one pass over the inputs.

Inputs are gathered into chunks. Each draw is read once per chunk, and run on all its batches.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfp_bdl._base.progress import Progress
from tfp_bdl._base.types import Inputs, Nest, Targets, Verbose
from tfp_bdl._data import arrays
from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import head_names
from tfp_bdl.posterior._provenance import columns_of
from tfp_bdl.posterior._sources.source import Draw

CHUNK_BYTES = 128 * 2**20  # Inputs, with what it takes to score one draw's outputs.
_COPIES_TO_SCORE = 28  # Of the outputs; most are in float64.
_COPIES_TO_SUMMARISE = 2  # A summary has the shape of one draw's outputs, in float64.


class _Piece(NamedTuple):
    """A batch, or some of its rows. `cost` is in bytes."""

    x: Nest
    y: Nest
    cost: int
    shapes: list[tuple[int, ...]]
    ends_batch: bool


class Chunk:
    """Consecutive batches whose examples have one shape."""

    def __init__(self, pieces: list[_Piece], progress: Progress) -> None:
        self._inputs = [(arrays.as_tensors(piece.x), piece.ends_batch) for piece in pieces]
        self._progress = progress
        self.size = sum(_num_examples(piece.x) for piece in pieces)
        self.y = tf.nest.map_structure(arrays.join, *(piece.y for piece in pieces))

    def run(self, draws: Sequence[Draw]) -> Outputs:
        """Per head, outputs `[draws, examples, ...]` and the mask."""
        stacked: list[np.ndarray] = []
        for index, draw in enumerate(draws):
            outputs = self._run_one(draw)
            if not stacked:
                stacked = [np.empty((len(draws), *v.shape), v.dtype) for v in outputs.values]
            if [v.shape for v in outputs.values] != [s.shape[1:] for s in stacked]:
                raise ValueError(
                    "The merged posteriors must give outputs of one shape. Received: "
                    f"{[s.shape[1:] for s in stacked]} and {[v.shape for v in outputs.values]}"
                )
            for target, value in zip(stacked, outputs.values, strict=True):
                target[index] = value
        return Outputs(stacked, outputs.masks)

    def _run_one(self, draw: Draw) -> Outputs:
        weights = draw.chain.function.place(draw.tensors())
        results = []
        for x, ends_batch in self._inputs:
            results.append(draw.chain.function(weights, x, draw.key()))
            if ends_batch:
                self._progress.advance()
        return tf.nest.map_structure(arrays.join, *results)


class Passes:
    """Iterates over the chunks of some data.

    Attributes:
        structure: The nest in which the model returns its outputs.
        head_names: Their names.
        bytes_per_example: The size of one draw's outputs.
    """

    def __init__(
        self, draws: Sequence[Draw], x: Inputs, y: Targets, *, batch_size: int, verbose: Verbose
    ) -> None:
        batches = arrays.stream(x, y, batch_size, columns_of(draws))
        first = next(batches)
        # One example shows the outputs' structure and size before any real work is done.
        example = arrays.as_tensors(arrays.take(first[0], slice(1)))
        function = draws[0].chain.function
        probe = function(function.place(draws[0].tensors()), example)
        self.structure = function.structure
        self.head_names = head_names(function.model, function.structure)
        self.bytes_per_example = _num_bytes(probe.values)
        self._input_bytes = max(_num_bytes(arrays.take(first[0], slice(1))), 1)
        self._batches = itertools.chain([first], batches)
        count = arrays.count_batches(x, batch_size)
        self._most_examples = count and count * _num_examples(first[0])
        self._progress = Progress(verbose, count and count * len(draws), unit="batch")

    def __iter__(self) -> Iterator[Chunk]:
        pending: list[_Piece] = []
        size = 0
        for piece in itertools.chain.from_iterable(map(self._pieces, self._batches)):
            if pending and (size + piece.cost > CHUNK_BYTES or piece.shapes != pending[0].shapes):
                yield Chunk(pending, self._progress)
                pending, size = [], 0
            pending.append(piece)
            size += piece.cost
        yield Chunk(pending, self._progress)
        self._progress.finish()

    def run_all(self, draws: Sequence[Draw]) -> Outputs:
        """As `Chunk.run`, for all the data."""
        self._refuse_beyond_memory(len(draws), self._most_examples or 0)
        chunks, examples = [], 0
        for chunk in self:
            examples += chunk.size  # Data of unknown length is refused as soon as it is too long.
            self._refuse_beyond_memory(len(draws), examples)
            chunks.append(chunk.run(draws))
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

    def _refuse_beyond_memory(self, num_draws: int, examples: int) -> None:
        if not hasattr(os, "sysconf"):
            return
        needed = (num_draws + _COPIES_TO_SUMMARISE) * examples * self.bytes_per_example
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory / 2:
            raise MemoryError(
                f"The outputs of {num_draws} draws on `x` take {needed / 1e9:.1f} GB, more than "
                "half of the memory. Predict on part of `x`, or use `evaluate`, which streams."
            )

    def _pieces(self, batch: tuple[Nest, Nest]) -> Iterator[_Piece]:
        """The batch, in as few parts as fit in a chunk."""
        size = _num_examples(batch[0])
        # Outputs may grow with the inputs, where the batches' lengths vary.
        growth = max(_num_bytes(batch[0]) / size / self._input_bytes, 1)
        each = int(_num_bytes(batch) / size + _COPIES_TO_SCORE * self.bytes_per_example * growth)
        rows = max(CHUNK_BYTES // max(each, 1), 1)
        for start in range(0, size, rows):
            x, y = arrays.take(batch, slice(start, start + rows))
            is_last = start + rows >= size
            yield _Piece(x, y, each * _num_examples(x), _shapes((x, y)), is_last)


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


def _shapes(nest: Nest) -> list[tuple[int, ...]]:
    return [tuple(array.shape[1:]) for array in arrays.leaves(nest)]
