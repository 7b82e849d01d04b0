"""One pass over the data, which sums the Gauss-Newton curvature of the chosen weights."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, ops
from tfp_bdl._base import Nest, Shape, Tensor, checks
from tfp_bdl._data import arrays, streams
from tfp_bdl._graph import graphs, programs
from tfp_bdl._inference import laplace_layers
from tfp_bdl._inference.laplace_curvature import RANDOM_PROBES, Block, Fisher, Scales
from tfp_bdl._inference.laplace_layers import LinearMap, Tap, TappedModel, by_place, run_model
from tfp_bdl._model import ModelFunction, Outputs, live_weights_error, variables_among
from tfp_bdl.likelihoods import count_elements, law_at, unpadded, untempered

# MERGED plan:
# Which curvature to compute, and how, from one trace of the model.


_EXAMPLES = 7919  # A prime, so that the trace shows where the examples' axis has gone.
# Whether a tap cannot give that curvature, after a backward pass.
_IS_UNFIT: dict[str, Callable[[Tap], bool]] = {
    "full": lambda _: True,
    "kronecker": lambda tap: _mixes_examples(tap.inputs.shape),
    "diagonal": lambda tap: tap.inputs.shape[0] != _EXAMPLES,
}
KINDS = tuple(_IS_UNFIT)
# For "auto". An eigendecomposition takes the cube of the size; of 2,048, a few seconds.
_LARGEST_MATRIX = {"full": 2048, "kronecker": 8192}
_BYTES_PER_ENTRY = 5 * 8  # The sum, a batch's term, the eigenvectors and LAPACK's room.


@dataclasses.dataclass(frozen=True)
class CurvaturePlan:
    """How the chosen weights are divided, for one `kind` of curvature.

    Attributes:
        calls: The linear maps whose curvature comes from their taps, once for each call.
        others: The positions of the other chosen weights.
        heads: If the scored heads are linear in the chosen weights, the one that each call gives.
    """

    function: ModelFunction
    tapped: TappedModel
    kind: str
    calls: list[LinearMap]
    others: list[int]
    heads: list[int] | None

    @classmethod
    def of(
        cls,
        model: keras.Model,
        function: ModelFunction,
        program: graphs.Program,
        positions: list[int],
        fisher: Fisher,
        curvature: str,
    ) -> Self:
        """`program` is the function's."""
        chosen = [function.variables[i] for i in positions]
        if live := variables_among(chosen, program.variables):
            raise live_weights_error([chosen[i] for i in live])
        tapped = TappedModel(model, positions)
        traced, outputs, taps, laws = _rehearsed(tapped, program, fisher)

        def planned(kind: str, is_unfit: Callable[[Tap], bool], heads: list[int] | None) -> Any:
            unfit = {tap.map for tap in taps if heads is None and is_unfit(tap)}
            calls = [tap.map for tap in taps if tap.map not in unfit]
            others = sorted(set(positions).difference(*(each.positions for each in calls)))
            return cls(function, tapped, kind, calls, others, heads)

        others = set(positions).difference(*(tap.map.positions for tap in taps))
        heads = None if others else laplace_layers.heads_of(traced, outputs, taps, fisher, laws)
        for likelihood, head in zip(fisher.likelihoods, outputs.values, strict=True):
            plain = untempered(likelihood)
            if not (getattr(plain, "from_logits", True) or programs.ending_of(head)):
                raise ValueError(
                    "Probabilities cannot be linearised, so the model must give logits, or have "
                    "Keras's own softmax or sigmoid as its last step, outside any loop."
                )
        plans = {kind: planned(kind, is_unfit, heads) for kind, is_unfit in _IS_UNFIT.items()}
        if curvature == "kronecker" and not plans[curvature].calls:
            raise ValueError(
                '`curvature` must be "full" or "diagonal" here: a Kronecker curvature needs a '
                "stock Dense or Conv layer among `layers`, without LoRA and outside any loop."
            )
        if curvature == "auto":
            curvature = next(kind for kind, plan in plans.items() if plan.is_affordable())
        plans[curvature].refuse_beyond_memory()
        return plans[curvature]

    @property
    def maps(self) -> list[LinearMap]:
        return list(dict.fromkeys(self.calls))

    def is_affordable(self) -> bool:
        if self.kind == "diagonal":
            return True
        sides = self._sides()
        return 0 < max(sides, default=0) <= _LARGEST_MATRIX[self.kind] and self._fits()

    def refuse_beyond_memory(self) -> None:
        if not self._fits():
            poorer = " or ".join(f'"{kind}"' for kind in KINDS[KINDS.index(self.kind) + 1 :])
            raise MemoryError(
                f"The {self.kind} curvature of these weights needs {self._bytes() / 1e9:,.1f} GB, "
                f"more than half of the memory. Choose fewer `layers`{poorer and ', or ' + poorer}."
            )

    def _fits(self) -> bool:
        return self._bytes() <= checks.total_memory() / 2

    def _sides(self) -> list[int]:
        """Of the square matrices that it decomposes."""
        if self.kind == "kronecker":
            return [side for each in self.maps for side in (each.fan_in, each.width)]
        return self._sizes() if self.kind == "full" else []

    def _sizes(self) -> list[int]:
        others = sum(math.prod(self.function.variables[i].shape) for i in self.others)
        return [*(each.fan_in * each.width for each in self.maps), others]

    def _bytes(self) -> int:
        return _BYTES_PER_ENTRY * (sum(side**2 for side in self._sides()) + sum(self._sizes()))


def _rehearsed(
    tapped: TappedModel, program: graphs.Program, fisher: Fisher
) -> tuple[graphs.Program, Outputs, list[Tap], dict[int, laplace_layers.LawKind]]:
    """A trace for `_EXAMPLES` examples; its outputs, its taps, and what each head's law is."""
    maps: list[LinearMap] = []
    laws = {}

    def forward(weights: list[Tensor], x: Nest) -> Nest:
        outputs, taps = tapped.forward(weights, x)
        maps[:] = [tap.map for tap in taps]
        for head in fisher.heads:
            law = law_at(fisher.likelihoods[head], outputs.values[head])
            laws[head] = laplace_layers.LawKind(law.task, bool(law.information()))
        return outputs, [(tap.inputs, tap.outputs) for tap in taps]

    def spec_of(part: Any) -> Any:
        return None if part is None else compiling.spec([_EXAMPLES, *part.shape[1:]], part.dtype)

    weights, x, _ = program.specs
    traced = graphs.Program(forward, [weights, keras.tree.map_structure(spec_of, x)])
    outputs, ends = traced.outputs
    taps = [Tap(each, *map(programs.origin_of, own)) for each, own in zip(maps, ends, strict=True)]
    tapped.note_ties(traced, outputs, taps)
    return traced, outputs, [tap for tap in taps if tap.map not in tapped.unseen], laws


def _mixes_examples(shape: Shape) -> bool:
    """As a layer on a table does, whose gradient is summed over them."""
    return (count_elements(shape) or 0) % _EXAMPLES != 0


# MERGED sweeps


_MOST_GRADIENTS = 2**25  # Numbers, of the examples whose own gradients are held at once.


class Sweep(abc.ABC):
    """It is given the batches one by one.

    Attributes:
        fit: The log-likelihood so far, and the number of targets.
        is_exact: False once random probes have been used.
    """

    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor]) -> None:
        self._plan, self._fisher, self._weights = plan, fisher, weights
        self.fit, self.is_exact = np.zeros(2), True
        self._fit_of = compiling.in_double(lambda batch: fisher.fit(Outputs(*batch[0]), batch[1]))

    @abc.abstractmethod
    def add(self, x: Nest, y: Nest) -> None:
        """They are nests of tensors."""

    @abc.abstractmethod
    def blocks(self, scales: Scales) -> list[Block]: ...


class OfOutputLayers(Sweep):
    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor]) -> None:
        super().__init__(plan, fisher, weights)
        self._sums = {each: laplace_layers.OutputCurvature(each, plan.kind) for each in plan.maps}
        self._run = compiling.jit(self._rows)

    def add(self, x: Nest, y: Nest) -> None:
        outputs, rows = compiling.for_any_batch(self._run, x, self._weights)
        self.fit += np.asarray(self._fit_of((outputs, y)))
        for linear, own in zip(self._plan.calls, rows, strict=True):
            self._sums[linear].add(own)

    def blocks(self, scales: Scales) -> list[Block]:
        return [each.block(scales) for each in self._sums.values()]

    def _rows(self, x: Nest, weights: list[Tensor]) -> Nest:
        plan = self._plan
        return laplace_layers.rows_of(plan.tapped, weights, x, plan.heads or (), self._fisher)


class ByBackpropagation(Sweep):
    """A backward pass for each probe. The weights of `plan.others` need each example's own."""

    def __init__(
        self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor], seed: int
    ) -> None:
        super().__init__(plan, fisher, weights)
        self._rng = np.random.default_rng(seed)
        self._of_maps: Nest = None
        self._of_others: Any = 0
        self._run, self._run_others = (
            compiling.jit(self._factors),
            compiling.jit(self._gradients),
        )
        sizes = [sum(math.prod(weights[i].shape) for i in plan.others), 1]
        sizes += [each.fan_in * each.width for each in plan.maps if plan.kind == "diagonal"]
        self._rows = max(_MOST_GRADIENTS // max(sizes), 1)

    def add(self, x: Nest, y: Nest) -> None:
        if streams.is_joined(streams.Rows(x, y)):
            raise ValueError(
                "A batch whose parts differ in length, as joined graphs do, cannot be split into "
                "examples. So `layers` must be the model's last Dense layers."
            )
        for start in range(0, len(arrays.leaves(x)[0]), self._rows):
            self._add(*arrays.take((x, y), slice(start, start + self._rows)))

    def blocks(self, scales: Scales) -> list[Block]:
        plan, found = self._plan, []
        for linear, (outputs, inputs, count) in zip(plan.maps, self._of_maps, strict=True):
            if plan.kind == "kronecker":
                found.append(Block.kronecker(linear.positions, scales, inputs / count, outputs))
            else:
                found.append(Block.diagonal(linear.positions, scales, outputs))
        make = Block.full if plan.kind == "full" else Block.diagonal
        return [*found, make(plan.others, scales, self._of_others)] if plan.others else found

    def _add(self, x: Nest, y: Nest) -> None:
        seed = ops.cast(self._rng.integers(2**30, size=2), "int32")
        count, outputs, sums = compiling.for_any_batch(self._run, x, self._weights, seed)
        self.fit += np.asarray(self._fit_of((outputs, y)))
        sums = keras.tree.map_structure(lambda each: np.asarray(each, np.float64), sums)
        self._of_maps = (
            keras.tree.map_structure(np.add, self._of_maps, sums) if self._of_maps else sums
        )
        for index in range(int(count)) if self._plan.others else ():
            rows = compiling.for_any_batch(
                self._run_others, (x, outputs), self._weights, ops.cast(index, "int32"), seed
            )
            rows = np.asarray(rows, np.float64)
            is_full = self._plan.kind == "full"
            self._of_others += rows.T @ rows if is_full else np.einsum("ij,ij->j", rows, rows)

    def _factors(self, x: Nest, weights: list[Tensor], seed: Tensor) -> Nest:
        maps: list[LinearMap] = []

        def run(mark: autodiff.Mark) -> Nest:
            outputs, taps = self._plan.tapped.forward(weights, x, mark)
            maps[:] = [tap.map for tap in taps]
            return outputs.values, (outputs, [tap[1:] for tap in taps])

        (outputs, tensors), pull_back = autodiff.to_marks(run)
        exact = self._fisher.exact_count(outputs)
        self.is_exact &= exact is not None
        calls = [[i for i, each in enumerate(maps) if each == linear] for linear in self._plan.maps]
        groups = [[Tap(maps[i], *tensors[i]) for i in own] for own in calls]
        patches = [[tap.map.patches(tap.inputs) for tap in group] for group in groups]

        def add_probe(index: Tensor, totals: list[Tensor]) -> Nest:
            found = pull_back(self._fisher.probe(outputs, index, seed))
            cotangents = [[found[i] for i in own] for own in calls]
            terms = map(self._of_probe, self._plan.maps, patches, cotangents)
            return index + 1, [total + term for total, term in zip(totals, terms, strict=True)]

        count, is_diagonal = exact or RANDOM_PROBES, self._plan.kind == "diagonal"
        shapes = [(m.fan_in if is_diagonal else m.width, m.width) for m in self._plan.maps]
        totals = [ops.namespace().zeros(shape, "float64") for shape in shapes]
        if totals:
            totals = ops.while_loop(lambda i, _: i < count, add_probe, (0, totals))[1]
        inputs = [
            (0, 0) if is_diagonal else _moment(*each) for each in zip(groups, patches, strict=True)
        ]
        sums = [(total, *each) for total, each in zip(totals, inputs, strict=True)]
        return count, outputs, sums

    def _of_probe(self, linear: LinearMap, patches: Nest, cotangents: Nest) -> Tensor:
        """Each argument has an entry for each call of the map."""
        pairs = [
            (a, by_place(g, linear.width))
            for a, g in zip(patches, cotangents, strict=True)
            if g is not None
        ]
        if not pairs:  # No scored head reads it.
            return ops.zeros([], "float64")
        if self._plan.kind == "kronecker":
            rows = [ops.reshape(g, [-1, linear.width]) for _, g in pairs]
            return ops.cast(ops.add_n([ops.inner_products(g, g) for g in rows]), "float64")
        if len(pairs) == 1 and pairs[0][0].shape[1] == 1:
            a, g = (ops.square(each[:, 0]) for each in pairs[0])
            return ops.cast(ops.inner_products(a, g), "float64")
        each = ops.add_n([ops.inner_products(a, g) for a, g in pairs])
        return ops.cast(ops.sum(ops.square(each), 0), "float64")

    def _gradients(self, batch: Nest, weights: list[Tensor], index: Tensor, seed: Tensor) -> Tensor:
        """`[examples, weights]`, for one probe."""
        chosen = [weights[i] for i in self._plan.others]

        def of_example(example: Nest) -> Tensor:
            def run(chosen: list[Tensor]) -> list[Tensor]:
                by_position = dict(zip(self._plan.others, chosen, strict=True))
                values = [by_position.get(i, value) for i, value in enumerate(weights)]
                return run_model(self._plan.function, values, example[0]).values

            found = autodiff.gradient(run, chosen, example[1])
            return ops.concatenate(
                [ops.cast(ops.reshape(g, [-1]), chosen[0].dtype) for g in found], 0
            )

        x, outputs = batch
        probe = self._fisher.probe(Outputs(*outputs), index, seed)
        return compiling.map_examples(of_example, (x, probe))


def _moment(taps: Sequence[Tap], patches: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The sum of the patches' outer products, and their number, without padding."""
    products, count = [], ops.zeros([], "float64")
    for tap, rows in zip(taps, patches, strict=True):
        mask, places = tap.mask, ops.ones_like(rows[..., 0])
        if mask is not None and tap.inputs.ndim == 3 and tap.map.layer.kernel.ndim == 2:
            rows, places = unpadded(rows, mask), unpadded(places, mask)
        rows = ops.cast(ops.reshape(rows, [-1, tap.map.fan_in]), "float64")
        products.append(ops.inner_products(rows, rows))
        count += ops.sum(ops.cast(places, "float64"))
    return ops.add_n(products), count
