"""Which curvature to compute, and how, from one trace of the model."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import keras

from tfp_bdl._backend import compiling, graphs, programs
from tfp_bdl._base import memory
from tfp_bdl._base.types import Nest, Shape, Tensor
from tfp_bdl._model import substitution
from tfp_bdl._model.function import ModelFunction, Outputs
from tfp_bdl.inference._laplace import output_layers
from tfp_bdl.inference._laplace.fisher import Fisher
from tfp_bdl.inference._laplace.taps import LinearMap, Tap, TappedModel
from tfp_bdl.likelihoods import _scoring, _targets
from tfp_bdl.likelihoods._tempered import untempered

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
        if live := substitution.among(chosen, program.variables):
            raise substitution.live_weights_error([chosen[i] for i in live])
        tapped = TappedModel(model, positions)
        traced, outputs, taps, laws = _rehearsed(tapped, program, fisher)

        def planned(kind: str, is_unfit: Callable[[Tap], bool], heads: list[int] | None) -> Any:
            unfit = {tap.map for tap in taps if heads is None and is_unfit(tap)}
            calls = [tap.map for tap in taps if tap.map not in unfit]
            others = sorted(set(positions).difference(*(each.positions for each in calls)))
            return cls(function, tapped, kind, calls, others, heads)

        others = set(positions).difference(*(tap.map.positions for tap in taps))
        heads = None if others else output_layers.heads_of(traced, outputs, taps, fisher, laws)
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
        return self._bytes() <= memory.total() / 2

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
) -> tuple[graphs.Program, Outputs, list[Tap], dict[int, output_layers.LawKind]]:
    """A trace for `_EXAMPLES` examples; its outputs, its taps, and what each head's law is."""
    maps: list[LinearMap] = []
    laws = {}

    def forward(weights: list[Tensor], x: Nest) -> Nest:
        outputs, taps = tapped.forward(weights, x)
        maps[:] = [tap.map for tap in taps]
        for head in fisher.heads:
            law = _scoring.law_of(fisher.likelihoods[head], outputs.values[head])
            laws[head] = output_layers.LawKind(law.task, bool(law.information()))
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
    return (_targets.count_elements(shape) or 0) % _EXAMPLES != 0
