"""A draw whose weights are held in memory."""

from tfp_bdl.posterior._sources.source import Chain, Draw, Key, Record, Source, Values


class Snapshot(Source):
    """One draw. Each is a source of its own, so that thinning a posterior frees memory."""

    def __init__(
        self, chain: Chain, record: Record, values: Values, key: Key | None, is_markov: bool = True
    ) -> None:
        super().__init__(chain, [record], keys=None if key is None else [key], is_markov=is_markov)
        self._values = values

    def read(self, index: int) -> Values:
        return self._values


def in_memory(chain: Chain, record: Record, values: Values, key: Key | None = None) -> Draw:
    return Draw(Snapshot(chain, record, values, key), 0)
