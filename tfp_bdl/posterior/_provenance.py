"""What the records of several chains say about pooling them."""

from collections.abc import Collection, Hashable, Iterable, Sequence

from tfp_bdl._data.frames import Columns, check_order
from tfp_bdl.posterior._sources.source import Chain, Draw

SHARED_SEED = "share a seed, and so their noise: they soon follow one path, and count as one chain."
NEW_SEEDS = (
    "Give each run its own `seed`. `keras.models.clone_model` copies the compiled sampler's, so "
    "compile each clone with a new sampler."
)


def echoes(draws: Sequence[Draw]) -> dict[str, str]:
    """By id, each chain that had the noise of an earlier one over the same steps; and that one."""
    steps: dict[tuple[int, Chain], list[int]] = {}
    for draw in draws:
        if draw.record.seed is not None and draw.record.step and draw.record.temperature:
            steps.setdefault((draw.record.seed, draw.chain), []).append(draw.record.step)
    found: dict[str, str] = {}
    earlier: dict[Hashable, list[tuple[str, int, int]]] = {}
    for (seed, chain), own in steps.items():
        shapes = tuple(tuple(variable.shape) for variable in chain.function.variables)
        for other, first, last in earlier.setdefault((seed, shapes), []):
            if other != chain.id and min(own) <= last and first <= max(own):
                found.setdefault(chain.id, other)
        earlier[seed, shapes].append((chain.id, min(own), max(own)))
    return found


def columns_of(chains: Iterable[Chain]) -> Columns:
    """The labels in the data frames that the chains were trained on, as far as they are known."""
    found: Columns = {}
    for chain in chains:
        own = chain.settings.get("columns", {})
        # A store may hold chains whose labels are others altogether. The first chain's count then.
        check_order({p: own[p] for p in own if set(own[p]) == set(found.get(p, ()))}, found)
        found = own | found
    return found


def check_columns(chains: Collection[Chain]) -> None:
    """Refuses chains that could not be given one data frame."""
    found = columns_of(chains)
    for chain in chains:
        check_order(chain.settings.get("columns", {}), found)
