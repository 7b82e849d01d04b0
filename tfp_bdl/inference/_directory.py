"""The `directory` of `sample`: a store of the draws so far, with a backup of each chain."""

import time
from pathlib import Path
from typing import Any

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import checks
from tfp_bdl._storage import files
from tfp_bdl.inference._chain import Position, RunningChain
from tfp_bdl.inference._models import Member
from tfp_bdl.inference._recipe import Recipe
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior._sources import stored
from tfp_bdl.posterior._sources.source import Chain, Draw, Record, Values
from tfp_bdl.posterior._store.chain_folder import ChainFolder
from tfp_bdl.posterior._store.directory import Store

_SECONDS_BETWEEN_BACKUPS = 10.0


class StoredChain(RunningChain):
    """It starts from its folder's backup, if there is one, and drops any later draw."""

    def __init__(self, member: Member, recipe: Recipe, folder: ChainFolder) -> None:
        super().__init__(member, recipe, folder.read_chain(member.function))
        self._folder, self._path = folder, folder.path / "backup.npz"
        self._backed_up_at = time.monotonic()
        if self._path.exists():
            header = files.read_header(self._path)
            self.step, self.losses, self.fault = header["step"], header["losses"], header["fault"]
        self._remove_unwanted_draws()
        self.draws = folder.read_draws(self.chain)
        if not self.fault and len(self.draws) != len(self.losses):
            raise files.DamagedFileError(
                f"{folder.path} has lost some draws. Delete its {self._path.name} to run it again."
            )

    def position(self) -> Position:
        first = super().position()
        if not self.step:
            return first
        saved = files.read_arrays(self._path)
        values = [
            ops.cast(saved[i], like.dtype) for i, like in enumerate(keras.tree.flatten(first))
        ]
        return keras.tree.pack_sequence_as(first, values)

    def back_up(self, position: Position, *, is_last: bool = False) -> None:
        if is_last or time.monotonic() > self._backed_up_at + _SECONDS_BETWEEN_BACKUPS:
            values = {} if self.has_ended else dict(enumerate(keras.tree.flatten(position)))
            header = {"step": self.step, "losses": self.losses, "fault": self.fault}
            files.write_arrays(self._path, values, header)
            self._remove_unwanted_draws()
            self._backed_up_at = time.monotonic()

    def _keep(self, record: Record, values: Values) -> Draw:
        return self._folder.write(self.step, self.chain, stored.header_for(record), values)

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
        self._note = self._store.read_start() if self._store.exists() else {}
        self.chosen: dict[str, Any] = self._note.get("chosen", {})

    def close(self) -> None:
        self._lock.release()

    def claim(self, call: dict[str, Any]) -> None:
        """`call` is what must be the same in two starts of one run, as JSON."""
        theirs, self._note["call"] = self._note.get("call"), call
        if self._store.exists() and theirs != call:
            changed = sorted(name for name in call if theirs and theirs.get(name) != call[name])
            reason = f"its run differs in {changed}" if changed else "it holds another posterior"
            rule = f"new, or that of the same call, but {reason}"
            raise FileExistsError(checks.message("directory", rule, str(self._store.path)))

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
