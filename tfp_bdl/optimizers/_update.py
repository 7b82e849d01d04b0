"""The update of one bundle of a Keras optimizer's variables, and how it is compiled.

An update is compiled with XLA whether or not the model is. XLA can slow a model's convolutions, but
an update always gains from it: unfused, each of its operations is a pass over memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Tensor
from tfp_bdl._chain import ChainState, Dynamics, step
from tfp_bdl._rules import Cycles, Rule, Step
from tfp_bdl.priors import Prior

# Some rules need no noise at temperature 0, but skipping it takes branches. For a variable with
# fewer elements than this, compiling the branches costs more than they save.
_SIZE_WORTH_BRANCHING = 2**14
_MOST_SHARED_UPDATES = 64


class Scalars(NamedTuple):
    """The inputs of an update besides the gradients. Only a sampler has the last four."""

    index: Tensor
    learning_rate: Tensor
    temperature: Tensor | None = None
    seed: Tensor | None = None
    noise_stream: Tensor | None = None  # For a bundle of one variable.
    share: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class Update:
    """The constants in the trace of a bundle's update. Equal updates share one trace.

    Attributes:
        variables: The shape and dtype of each variable's state, as `compiling.spec` gives them.
        noise_streams: One for each variable; None if `Scalars.noise_stream` gives the only one.
        keys: They stand for the rule and the priors when updates are compared.
    """

    rule: Rule[Any] = dataclasses.field(compare=False)
    state_type: Any
    variables: tuple[Any, ...]
    device: Hashable
    num_data: int = 1
    cycles: Cycles | None = None
    noise_streams: tuple[int, ...] | None = None
    priors: Sequence[Prior | None] = dataclasses.field(default=(), compare=False)
    is_fine_tuning: bool = False
    keys: tuple[Hashable, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", tuple(map(_key_of, [self.rule, *self.priors])))

    def compile(self) -> Callable[..., None]:
        """A compiled `assign`, for the variables of one optimizer."""
        if self._is_large:  # With the assignments inside XLA, no copy of the variable is made.
            return compiling.jit(self.assign, xla=True)
        # The assignments stay outside XLA, which would compile a kernel for each one.
        is_shareable = not any(isinstance(key, int) for key in self.keys)
        advance = _shared_advance(self) if is_shareable else compiling.jit(self.advance, xla=True)
        return compiling.jit(functools.partial(self.assign, advance=advance))

    def assign(
        self,
        columns: Sequence[Sequence[Any]],
        gradients: Sequence[Tensor],
        scalars: Scalars,
        advance: Callable[..., list[Tensor]] | None = None,
    ) -> None:
        """Takes a step in place. `columns` lists the variables, then each of their slots in turn.

        `advance` is a compiled version of the method `advance`.
        """
        # An accelerator would stop at each branch, and wait for the host to choose.
        can_skip_noise = self.rule.can_skip_noise and scalars.share is not None
        if self._is_large and can_skip_noise and not compiling.has_accelerator():
            self._assign_in_branches([column[0] for column in columns], gradients[0], scalars)
            return
        [bundle] = self._dynamics(scalars).bundles
        values = [bundle.join(column) for column in columns]
        values = (advance or self.advance)(values, bundle.join(gradients), scalars)
        for column, joined in zip(columns, values, strict=True):
            for position, value in bundle.split(joined).items():
                column[position].assign(value)

    def advance(
        self, values: Sequence[Tensor], gradient: Tensor, scalars: Scalars, has_noise: bool = True
    ) -> list[Tensor]:
        """The bundle's next weights and slots, from the present ones. Each is a joined tensor."""
        dynamics, (weights, *slots) = self._dynamics(scalars), values
        [bundle] = dynamics.bundles

        def by_variable(joined: Tensor) -> list[Tensor]:
            parts = bundle.split(ops.cast(joined, bundle.dtype))  # Widens weights of 16 bits.
            return [parts[position] for position in range(len(parts))]

        temperature = 0.0 if scalars.temperature is None else scalars.temperature
        states = [self.state_type(*slots)]
        chain = step(
            dynamics,
            ChainState(by_variable(weights), states, scalars.index, scalars.seed, temperature),
            by_variable(gradient),
            learning_rate=scalars.learning_rate,
            share=scalars.share,
            has_noise=has_noise and scalars.seed is not None,
        )
        return [ops.cast(bundle.join(chain.weights), weights.dtype), *chain.rule_states[0]]

    @property
    def _is_large(self) -> bool:
        first, *others = self.variables
        return not others and math.prod(first.shape) >= _SIZE_WORTH_BRANCHING

    def _dynamics(self, scalars: Scalars) -> Dynamics:
        return Dynamics(
            self.rule,
            self.variables,
            self.priors or [None] * len(self.variables),
            self.num_data,
            cycles=self.cycles,
            noise_streams=self.noise_streams or [scalars.noise_stream],
            is_fine_tuning=self.is_fine_tuning,
        )

    def _assign_in_branches(self, variables: list[Any], gradient: Tensor, scalars: Scalars) -> None:
        def branch(scalars: Scalars, *, has_noise: bool = True) -> Callable[[], list[Tensor]]:
            return lambda: self.advance(
                list(map(ops.convert, variables)), gradient, scalars, has_noise
            )

        assert scalars.share is not None
        is_short, whole = scalars.share < 1, scalars._replace(share=None)
        current = Step(scalars.index, None, scalars.temperature, self.cycles)
        is_cold = current.cold_while_exploring().temperature <= 0
        cases = [
            (is_short, branch(scalars)),
            (~is_short & ~is_cold, branch(whole)),
            (~is_short & is_cold, branch(whole, has_noise=False)),
        ]
        compiling.assign_one_of(variables, cases)


def _key_of(part: Any) -> Hashable:
    """A built-in rule's or prior's class and settings. With arrays or a user's class, its `id`."""
    if part is None:
        return None
    is_built_in = type(part).__module__.startswith("tfp_bdl.")
    if is_built_in and all(isinstance(value, Hashable) for value in vars(part).values()):
        return type(part).__qualname__, type(part).__module__, tuple(vars(part).items())
    return id(part)


@functools.lru_cache(_MOST_SHARED_UPDATES)
def _shared_advance(update: Update) -> Callable[..., list[Tensor]]:
    """TensorFlow never frees what XLA has compiled, so optimizers with equal settings share it."""
    return compiling.jit(update.advance, xla=True)
