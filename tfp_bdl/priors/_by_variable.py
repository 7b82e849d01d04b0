"""A prior for each variable of one model, which finds them again in a part or a copy of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras

from tfp_bdl._backend.variables import path_of
from tfp_bdl.priors._families import Prior


class ByVariable(Mapping[str, Prior | None]):
    """`layout` has each variable's path and shape. Paths need not be unique, nor last.

    `frozen` has the paths of those of the model's weights that it has no prior for.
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
            self._by_pattern[pattern + f"(?#{number})" * (pattern in self._by_pattern)] = prior

    @classmethod
    def of_variables(
        cls,
        variables: Sequence[keras.Variable],
        priors: Sequence[Prior | None],
        frozen: Sequence[str] = (),
    ) -> Self:
        return cls([(path_of(v), v.shape) for v in variables], priors, frozen, variables)

    def __getitem__(self, pattern: str) -> Prior | None:
        return self._by_pattern[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_pattern)

    def __len__(self) -> int:
        return len(self._by_pattern)

    def __reduce__(self) -> tuple[Any, ...]:
        return ByVariable, (self.layout, self._priors, self.frozen)

    def __repr__(self) -> str:
        return f"<a prior for each of {len(self)} variables>"

    def of(self, variables: Sequence[keras.Variable]) -> list[Prior | None]:
        """They must be the model's own, or have all its shapes in order, or its paths."""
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
