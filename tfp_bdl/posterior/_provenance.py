"""What the records of several chains say about pooling them."""

from collections.abc import Sequence

from tfp_bdl._data.frames import Columns
from tfp_bdl.posterior._sources.source import Draw

SHARED_SEED = "share a seed, and so their noise: they soon follow one path, and count as one chain."
NEW_SEEDS = (
    "Give each run its own `seed`. `keras.models.clone_model` copies the compiled sampler's, so "
    "compile each clone with a new sampler."
)


def echoes(draws: Sequence[Draw]) -> dict[str, str]:
    """By id, each chain that had the noise of an earlier one over the same steps; and that one."""
    steps: dict[tuple[int, str], list[int]] = {}
    for draw in draws:
        if draw.record.seed is not None and draw.record.step and draw.record.temperature:
            steps.setdefault((draw.record.seed, draw.chain.id), []).append(draw.record.step)
    found: dict[str, str] = {}
    earlier: dict[int, list[tuple[str, int, int]]] = {}
    for (seed, chain), own in steps.items():
        for other, first, last in earlier.setdefault(seed, []):
            if min(own) <= last and first <= max(own):
                found.setdefault(chain, other)
        earlier[seed].append((chain, min(own), max(own)))
    return found


def columns_of(draws: Sequence[Draw]) -> Columns:
    """The names in the data frames that the chains were trained on, as far as they are known."""
    found: Columns = {}
    for chain in dict.fromkeys(draw.chain for draw in draws):
        for place, names in chain.settings.get("columns", {}).items():
            if (first := found.setdefault(place, names)) != names and set(first) == set(names):
                raise ValueError(
                    f"Merged posteriors must take the columns of `{place}` in one order. "
                    f"Received: {first} and {names}"
                )
    return found
