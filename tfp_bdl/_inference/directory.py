"""The `directory` of `sample`: a store of the draws so far, with a backup of each chain."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import checks
from tfp_bdl._data import Rows
from tfp_bdl._inference.chain import Position, RunningChain
from tfp_bdl._inference.models import Member
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._model import change_between, warn_of_unknown_data
from tfp_bdl._store import (
    Chain,
    ChainFolder,
    DamagedFileError,
    Draw,
    Record,
    Store,
    Values,
    header_for,
    read_arrays,
    read_header,
    write_arrays,
)
from tfp_bdl.likelihoods import Likelihoods

_SECONDS_BETWEEN_BACKUPS = 10.0


class StoredChain(RunningChain):
    """It starts from its folder's backup, if there is one, and drops any later draw."""

    def __init__(
        self, member: Member, recipe: Recipe, inputs: list[Rows], folder: ChainFolder
    ) -> None:
        super().__init__(member, recipe, inputs, folder.read_chain(member.function))
        self._folder, self._path = folder, folder.path / "backup.npz"
        self._backed_up_at = time.monotonic()
        header = read_header(self._path) if self._path.exists() else {}
        if header:
            self.step, self.losses, self.fault = header["step"], header["losses"], header["fault"]
        self._remove_unwanted_draws()
        self.draws = folder.read_draws(self.chain)
        if not self.fault and len(self.draws) != len(self.losses):
            raise DamagedFileError(
                f"{folder.path} has lost some draws. Delete its {self._path.name} to run it again."
            )
        if header and member.refresher and not header.get("has_own_statistics"):
            self._measure_stored_draws(header)

    def position(self) -> Position:
        first = super().position()
        if not self.step:
            return first
        saved = read_arrays(self._path)
        values = [
            ops.cast(saved[i], like.dtype) for i, like in enumerate(keras.tree.flatten(first))
        ]
        return keras.tree.pack_sequence_as(first, values)

    def back_up(self, position: Position, *, is_last: bool = False) -> None:
        if is_last or time.monotonic() > self._backed_up_at + _SECONDS_BETWEEN_BACKUPS:
            values = {} if self.has_ended else dict(enumerate(keras.tree.flatten(position)))
            header = {"step": self.step, "losses": self.losses, "fault": self.fault}
            write_arrays(self._path, values, header | {"has_own_statistics": True})
            self._remove_unwanted_draws()
            self._backed_up_at = time.monotonic()

    def _keep(self, record: Record, values: Values) -> Draw:
        return self._folder.write(self.step, self.chain, header_for(record), values)

    def _measure_stored_draws(self, header: dict[str, Any]) -> None:
        """Those that version 0.2 stored have the moving averages of training."""
        for draw in self.draws:
            step = draw.record.step or 0
            values = self._with_statistics(draw.read(), step)
            self._folder.write(step, self.chain, header_for(draw.record), values)
        header = header | {"has_own_statistics": True}
        write_arrays(self._path, read_arrays(self._path), header)

    def _remove_unwanted_draws(self) -> None:
        for step in self.recipe.draw_steps:
            if self.fault or step > self.step:
                self._folder.remove(step)


class Directory:
    """Holds the store's lock until it is closed.

    Attributes:
        chosen: What an earlier call drew or chose, such as the seed; empty in a new directory.
    """

    def __init__(self, path: Path) -> None:
        self._store = Store(path)
        self._lock = self._store.lock()
        try:
            self._note = self._store.read_start() if self._store.exists() else {}
        except Exception:
            self.close()
            raise
        self.chosen: dict[str, Any] = self._note.get("chosen", {})

    def close(self) -> None:
        self._lock.release()

    def claim(self, call: dict[str, Any], hash_rows: Callable[[], str | None]) -> None:
        """`call` is the run's identity. `hash_rows` gives what version 0.2 knew its data by."""
        theirs, self._note["call"] = self._note.get("call"), call
        if not self._store.exists():
            return
        if theirs is not None and "given weights" not in theirs:
            theirs, call = self._upgraded(theirs, call), call | {"data's hash": hash_rows()}
        change = change_between(theirs, call) if theirs else "it holds another posterior"
        if change:
            rule = f"new, or that of the same call, but {change}"
            raise FileExistsError(checks.message("directory", rule, str(self._store.path)))
        warn_of_unknown_data(theirs or {}, call, self._store.path)

    def folders(
        self, chains: list[Chain], likelihood: Likelihoods, chosen: dict[str, Any]
    ) -> list[ChainFolder]:
        """One for each chain. The first call makes them, and keeps `chosen` for later ones."""
        if not self._store.exists():
            self._store.remove_empty_folders()
            self._store.write_start(self._note | {"chosen": chosen})
            folders = [self._store.new_folder() for _ in chains]
            for folder, chain in zip(folders, chains, strict=True):
                folder.describe(chain, is_markov=True)
            self._store.commit(folders, likelihood)
        return self._store.folders()

    def _upgraded(self, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """The identity of a call that version 0.2 noted, whose temperature may have been chosen."""
        blueprints = [folder.blueprint for folder in self._store.folders()]
        gone = (
            "sampler",
            "data",
            "validation_data",
            *["temperature"] * (new["temperature"] == "auto"),
        )
        return {key: value for key, value in old.items() if key not in gone} | {
            "prior": by_chain(old["prior"]),
            "model": by_chain(each.identity() for each in blueprints),
            "given weights": by_chain(each[2] for each in old["model"]),
            **({"data's hash": old["data"]} if old["data"] else {"data": {}}),
        }


def by_chain(values: Iterable[Any]) -> dict[str, Any]:
    """Keyed, so that another number of chains is not also taken for other models."""
    return {f"chain {index}": value for index, value in enumerate(values)}
