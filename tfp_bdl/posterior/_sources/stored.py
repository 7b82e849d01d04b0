"""A draw whose weights stay on disk, and the header that describes it there."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from tfp_bdl._storage import files
from tfp_bdl.posterior._sources.snapshot import Snapshot
from tfp_bdl.posterior._sources.source import Chain, Draw, Key, Record, Source, Values


class StoredDraw(Source):
    def __init__(
        self, path: Path, chain: Chain, record: Record, key: Key | None, *, is_markov: bool
    ) -> None:
        super().__init__(chain, [record], keys=None if key is None else [key], is_markov=is_markov)
        self._path, self.location = path, path.parent.parent

    def read(self, index: int) -> Values:
        return files.read_arrays(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights, since it may be opened where the store is not."""
        key = self.keys and self.keys[0]
        return Snapshot, (self.chain, self.records[0], self.read(0), key, self.is_markov)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes.


def header_for(record: Record, *, weight: float = 1.0, key: Key | None = None) -> dict[str, Any]:
    return dataclasses.asdict(record) | {"weight": weight, "key": key}


def from_header(path: Path, chain: Chain, header: dict[str, Any], is_markov: bool | None) -> Draw:
    """If the store does not record `is_markov`, draws without a key count as a Markov chain."""
    fields = dict(header)
    weight, key = fields.pop("weight", 1.0), fields.pop("key", None)
    refuse_unknown(path, fields.keys() - {field.name for field in dataclasses.fields(Record)})
    is_markov = key is None if is_markov is None else is_markov
    return Draw(StoredDraw(path, chain, Record(**fields), key, is_markov=is_markov), 0, weight)


def refuse_unknown(path: Path, fields: Collection[str]) -> None:
    if fields:
        raise ValueError(
            f"{path} has the fields {sorted(fields)}, which this tfp_bdl does not know and which "
            "may change what its draws mean. Upgrade tfp_bdl."
        )
