"""How large the error of an adaptive step is, in units of the tolerance.

With additive noise a step is judged by its own increment. Where the noise depends on the state,
that would bias the solution: refusing some increments breaks the cancellation on which methods of
low order rely (Gaines & Lyons 1997). There a step is judged by a rehearsal with made-up noise, so
that its length is settled before its increment is seen.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._numerics import noise
from tfp_bdl.sde import _methods, _state
from tfp_bdl.sde._brownian import Increment, Span, StepNoise
from tfp_bdl.sde._diffusion import combined
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._stepper import GAUSS_POINTS, Advance, Stepper

_SMALLEST_ERROR = 1e-10
# Short of a step's end, where a drift that is given piece by piece may rightly switch.
_LATE = 1 - 2**-10


@dataclasses.dataclass(frozen=True)
class Judge:
    stepper: Stepper
    rtol: float
    atol: float

    @property
    def rehearses(self) -> bool:
        is_additive = self.stepper.equation.diffusion.is_additive
        return not (is_additive and self.stepper.method.drift_order > 1)

    def error(
        self, state: Parts, span: Span, trial: Advance, attempt: tf.Tensor, is_last: tf.Tensor
    ) -> tf.Tensor:
        step = self._rehearsal(state, span, attempt) if self.rehearses else trial.step
        assert step.error is not None
        diffusion, unseen = self.stepper.equation.diffusion, []
        if diffusion.is_additive and not diffusion.is_constant:
            unseen += self._bends(state, span)
        if step.late_error and self.stepper.is_guarded:
            # A drift need not exist at the final time: a bridge's is infinite there.
            share = tf.where(is_last, _methods.SHARK_STAGE, _LATE)
            unseen.append(step.late_error(tf.cast(share, span.size.dtype)))
        after = _state.plus(state, (1, step.change))
        allowed = [
            self.atol + self.rtol * tf.maximum(tf.abs(old), tf.abs(new))
            for old, new in zip(state, after, strict=True)
        ]
        # A jump in time cannot be placed more finely than the tree's shortest step.
        is_divisible = span.last - span.first > 1
        errors = [tf.where(is_divisible, _root_mean_square(each, allowed), 0.0) for each in unseen]
        return tf.reduce_max([_root_mean_square(step.error(), allowed), *errors])

    def _rehearsal(self, state: Parts, span: Span, attempt: tf.Tensor) -> _methods.Stride:
        """Heun's step with increments of a fixed size, on the large side, and random signs."""
        path = StepNoise(noise.make_key(tf.constant(0), "rehearsal"))
        draws = self.stepper.draw(span._replace(first=attempt), state, path).change
        signs = [draw if draw is None else tf.sign(draw) for draw in draws]
        made_up = Increment(_state.times(tf.sqrt(2 * span.size), signs), _state.times(0, signs))
        terms = self.stepper.terms(span, made_up)
        return _methods.BY_NAME["heun"].step(terms, state, (), span.time, span.size)

    def _bends(self, state: Parts, span: Span) -> list[Parts]:
        """The noise that a step misses by taking the diffusion to be linear in time.

        Gauss's points are irrational, so no period can hide between them and the step's ends.
        """
        equation = self.stepper.equation

        def at(share: float) -> Any:
            return equation.scales(span.time + share * span.size, state)

        before, after = at(0), at(1)
        bends = [combined((1, at(s)), (s - 1, before), (-s, after)) for s in GAUSS_POINTS]
        spreads = [equation.diffusion.spreads(bend, state) for bend in bends]
        return [_state.times(tf.sqrt(span.size), spread) for spread in spreads]


def _root_mean_square(errors: Parts, allowed: Parts) -> tf.Tensor:
    squares = sum(tf.reduce_sum(tf.square(e / a)) for e, a in zip(errors, allowed, strict=True))
    count = sum(tf.cast(tf.size(part), tf.float32) for part in allowed)
    error = tf.sqrt(tf.cast(squares, tf.float32) / tf.maximum(count, 1.0))
    return tf.where(tf.math.is_nan(error), np.inf, tf.maximum(error, _SMALLEST_ERROR))
