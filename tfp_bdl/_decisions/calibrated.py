"""What `Conformal` and `Abstention` share: their posterior, and saving and loading."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._base import Inputs, Nest, PathLike, Targets, Verbose
from tfp_bdl._decisions.predictor import Head, Predictor
from tfp_bdl._model import PerHead
from tfp_bdl._posterior import Posterior, draws_of, held_in_memory
from tfp_bdl._store import Calibration, open_store, write_store
from tfp_bdl.likelihoods import Likelihoods

_VERSION = 1


class Calibrated(abc.ABC):
    """A subclass keeps a record for each head, or None for one without a likelihood."""

    _kind: str

    @property
    def posterior(self) -> Posterior:
        """The posterior that was calibrated."""
        return self._predictor.posterior

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the posterior and its calibration to a directory, whole or not at all.

        Args:
            path: A directory, or a bucket's address, as for `Posterior.save`.
            overwrite: Whether to replace what is stored there.

        Raises:
            FileExistsError: If `path` holds a posterior and `overwrite` is False.
        """
        own, arrays = self._stored()
        header = {
            "kind": self._kind,
            "version": _VERSION,
            "predictor": self._predictor.as_json(),
            "structure": keras.saving.serialize_keras_object(self._structure),
            "shapes": self._shapes,
        }
        draws, calibration = draws_of(self.posterior), Calibration(header | own, arrays)
        write_store(path, draws, self.posterior.likelihood, calibration, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        model: keras.Model | Sequence[keras.Model] | None = None,
        likelihood: Likelihoods = None,
        custom_objects: dict[str, Any] | None = None,
    ) -> Self:
        """Opens what `save` wrote. It reads the draws into memory, so `path` may then be replaced.

        Args:
            path: The directory, or a bucket's address.
            model: The model, if Keras cannot rebuild it, as for `Posterior.load`.
            likelihood: The likelihood, if Keras cannot rebuild it.
            custom_objects: Classes that the stored ones need.

        Returns:
            An object that gives the same answers as the one that was saved.

        Raises:
            FileNotFoundError: If `path` holds nothing.
            ValueError: If it holds something else, or is damaged or from a newer version.
        """
        with open_store(path) as store:
            header, arrays = store.read_calibration() or ({"kind": "Posterior"}, [])
            if header["kind"] != cls._kind:
                raise ValueError(
                    f"`path` must hold what `{cls._kind}.save` wrote. Open {str(path)!r} with "
                    f"`{header['kind']}.load`."
                )
            if header["version"] > _VERSION:
                raise ValueError(f"A newer version of tfp_bdl wrote {str(path)!r}. Upgrade it.")
            posterior = held_in_memory(Posterior(*store.read(model, likelihood, custom_objects)))
        loaded = cls.__new__(cls)
        loaded._restore(posterior, header, list(arrays))  # noqa: SLF001
        return loaded

    def _hold_out(
        self, source: Any, x: Inputs, y: Targets, verbose: Verbose
    ) -> Sequence[Head | None]:
        self._predictor, self._verbose = Predictor.of(source), verbose
        heads, self._structure = self._predictor.read(x, y, targets=True, verbose=verbose)
        _refuse_padding(heads)
        self._shapes = [each and list(each.prediction.outputs.shape[2:]) for each in heads]
        return heads

    def _read(self, x: Inputs, y: Targets = None, *, targets: bool = False) -> list[Head | None]:
        heads, _ = self._predictor.read(x, y, targets=targets, verbose=self._verbose)
        if targets:
            _refuse_padding(heads)
        for head, shape in zip(heads, self._shapes, strict=True):
            if head and (found := head.prediction.outputs.shape[2:]) != tuple(shape or ()):
                raise ValueError(
                    "Each output is calibrated alone, so `x` must give outputs of the held-out "
                    f"shape, {tuple(shape or ())}. Received: {found}"
                )
        return heads

    def _pack(self, results: Sequence[Nest]) -> PerHead:
        return keras.tree.pack_sequence_as(self._structure, list(results))

    @abc.abstractmethod
    def _stored(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The subclass's part of the header, and its arrays."""

    def _restore(
        self, posterior: Posterior, header: dict[str, Any], arrays: list[np.ndarray]
    ) -> None:
        self._predictor, self._verbose = Predictor.from_json(posterior, header["predictor"]), "auto"
        self._structure = keras.saving.deserialize_keras_object(header["structure"])
        self._shapes = header["shapes"]


def _refuse_padding(heads: Sequence[Head | None]) -> None:
    masks = [each.prediction.mask for each in heads if each]
    if not all(mask is None or np.all(mask) for mask in masks):
        raise ValueError(
            "Each output is calibrated alone, on all the held-out examples, so none may be padding."
        )
