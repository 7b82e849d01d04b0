"""A network to first order in some of its weights."""

from collections.abc import Callable

import jax

from tfp_bdl._backend import programs
from tfp_bdl._backend.on_jax import compiling, graphs
from tfp_bdl._base.types import Nest, Tensor


def linearized(
    run: Callable[[list[Tensor]], tuple[list[Tensor], Nest]],
    weights: list[Tensor],
    deviations: dict[int, Tensor],
) -> tuple[list[Tensor], Nest]:
    program = graphs.Program(run, [compiling.batch_specs(weights)])
    [placeholders], (heads, masks) = program.inputs, program.outputs
    raw = programs.before_endings(heads)

    def forward(chosen: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        feeds = {each.name: chosen.get(i, weights[i]) for i, each in enumerate(placeholders)}
        found = program.replay(feeds, [*raw, *jax.tree.leaves(masks)])
        return found[: len(raw)], found[len(raw) :]

    centre = {i: weights[i] for i in deviations}
    values, changes, found = jax.jvp(forward, (centre,), (deviations,), has_aux=True)
    moved = {
        each.name: value if change.dtype == jax.dtypes.float0 else value + change
        for each, value, change in zip(raw, values, changes, strict=True)
    }
    unmoved = {each.name: weight for each, weight in zip(placeholders, weights, strict=True)}
    return program.replay(unmoved | moved, heads), jax.tree.unflatten(
        jax.tree.structure(masks), found
    )
