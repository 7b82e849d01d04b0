"""A prior for each variable of one model. Pickled estimators name this module."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from tfp_bdl._backend import path_of
from tfp_bdl._base import configs
from tfp_bdl.priors._families import Prior


class ByVariable(Mapping[str, Prior | None]):
    """The priors of a model's variables, which also apply to a part or a copy of the model.

    Attributes:
        layout: Each variable's path and shape. Paths may repeat, and may differ in a copy.
        frozen: The paths of the model's weights that have no prior.
    """

    def __init__(
        self,
        layout: Sequence[Any],
        priors: Sequence[Prior | None],
        frozen: Sequence[str] = (),
        variables: Sequence[keras.Variable] = (),
    ) -> None:
        self.layout = [[path, list(shape)] for path, shape in layout]
        self._priors, self.frozen, self._variables = list(priors), list(frozen), list(variables)
        self._by_pattern: dict[str, Prior | None] = {}
        for number, ((path, _), prior) in enumerate(zip(layout, priors, strict=True)):
            pattern = f"^{re.escape(path)}$"
            if pattern in self._by_pattern:
                pattern += f"(?#{number})"  # A regular expression's comment makes the key unique.
            self._by_pattern[pattern] = prior

    def __getitem__(self, pattern: str) -> Prior | None:
        return self._by_pattern[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_pattern)

    def __len__(self) -> int:
        return len(self._by_pattern)

    def __reduce__(self) -> tuple[Any, ...]:
        return ByVariable, (self.layout, self._priors, self.frozen)

    def __repr__(self) -> str:
        return f"<a prior for each of {len(self)} variables: {configs.show(self._priors)}>"

    def of(self, variables: Sequence[keras.Variable]) -> list[Prior | None]:
        """Matches variables by identity; or else all of them by shape, in order; or by path."""
        own = dict(zip(map(id, self._variables), self._priors, strict=False))
        layout: list[Any] = [[path_of(variable), list(variable.shape)] for variable in variables]
        missing = [path for path, _ in layout if path in self.frozen]
        if any(id(variable) in own for variable in variables):
            if not (missing := [path_of(v) for v in variables if id(v) not in own]):
                return [own[id(variable)] for variable in variables]
        elif not missing and [shape for _, shape in layout] == [shape for _, shape in self.layout]:
            return list(self._priors)
        elif not (missing := [entry[0] for entry in layout if self.layout.count(entry) != 1]):
            return [self._priors[self.layout.index(entry)] for entry in layout]
        raise ValueError(
            f"`prior` has no centre for {missing}. Call `priors.around` on the whole model that is "
            "to be trained, once its layers are unfrozen."
        )
