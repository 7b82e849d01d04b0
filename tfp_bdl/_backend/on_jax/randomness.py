"""The backend's own generators, for noise that need not be the same on both backends."""

from collections.abc import Callable
from typing import Any

import jax
from jax import numpy as jnp

from tfp_bdl._base import Tensor

Portable = Callable[[Any, Tensor, Any], Tensor]


def fold_in(seed: Tensor, number: Tensor) -> Tensor:
    return jax.random.key_data(jax.random.fold_in(_key(seed), number)).astype("int32")


def signs(shape: Any, seed: Any) -> Tensor:
    return jax.random.rademacher(_key(seed), tuple(shape), "float32")


def sample(distribution: Any, seed: Tensor) -> Tensor:
    return distribution.draw(Generator(seed))


class Generator:
    """`generator.normal(shape)` is `jax.random.normal` with a key of its own, and so on."""

    def __init__(self, seed: Tensor) -> None:
        self.seed, self._key = seed, _key(seed)

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        self._key, key = jax.random.split(self._key)
        return lambda *arguments: getattr(jax.random, name)(key, *arguments)


class ScaledNormal:
    def __init__(self, portable: Portable) -> None:
        self._portable = jax.jit(portable, static_argnums=0)

    def __call__(self, like: Tensor, key: Tensor, stream: int, gain: Any) -> Tensor:
        return (gain * self._portable(like.shape, key, stream)).astype(like.dtype)


def _key(seed: Any) -> Tensor:
    return jax.random.wrap_key_data(jnp.asarray(seed).astype("uint32"), impl="threefry2x32")
