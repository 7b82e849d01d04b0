"""Checks that refuse a call before it starts: of its arguments, and of the memory it may use.

A check of an argument returns the clean value, or raises an error that names the argument, the
rule and the value.
"""

import contextlib
import math
import numbers
import random
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
# Under cgroup v2 and v1, the root of the hierarchy and the file that holds a group's limit.
_CGROUP_LIMITS = {
    "": (Path("/sys/fs/cgroup"), "memory.max"),
    "memory": (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes"),
}


def message(name: str, rule: str, value: Any) -> str:
    return f"`{name}` must be {rule}. Received: {name}={value!r}"


def number(name: str, value: Any, rule: str = "a finite number") -> float:
    scalar = _unwrap(value)
    if isinstance(scalar, bool) or not isinstance(scalar, numbers.Real):
        raise TypeError(message(name, rule, value))
    if not math.isfinite(scalar):
        raise ValueError(message(name, rule, value))
    return float(scalar)


def positive(name: str, value: Any) -> float:
    rule = "a positive, finite number"
    if number(name, value, rule) <= 0:
        raise ValueError(message(name, rule, value))
    return float(value)


def non_negative(name: str, value: Any) -> float:
    rule = "a finite number >= 0"
    if number(name, value, rule) < 0:
        raise ValueError(message(name, rule, value))
    return float(value)


def fraction(name: str, value: Any, *, zero: bool = True, one: bool = True) -> float:
    """A number between 0 and 1; `zero` and `one` say whether the ends are allowed."""
    rule = f"a number in {'[' if zero else '('}0, 1{']' if one else ')'}"
    clean = number(name, value, rule)
    if not (0 < clean < 1 or (zero and clean == 0) or (one and clean == 1)):
        raise ValueError(message(name, rule, value))
    return clean


def integer(name: str, value: Any, *, minimum: int = 1) -> int:
    """A whole number; `6e4` counts as one."""
    rule = "a positive integer" if minimum == 1 else f"an integer >= {minimum}"
    clean = number(name, value, rule)
    if not clean.is_integer() or clean < minimum:
        raise ValueError(message(name, rule, value))
    return int(value)


def optional_integer(name: str, value: Any, *, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum=minimum)


def one_of(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(message(name, f"one of {list(options)}", value))
    return value


def seed(value: Any) -> int:
    """The given seed, or a new one from the generator that `keras.utils.set_random_seed` sets."""
    if value is None:
        return random.randrange(2**31)
    if integer("seed", value, minimum=0) >= 2**32:
        raise ValueError(message("seed", "less than 2**32", value))
    return int(value)


def shares(weights: Any, count: int) -> np.ndarray:
    """The weights of `count` draws, scaled to sum to 1. None gives equal shares."""
    values = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    is_usable = values.shape == (count,) and np.isfinite(values).all() and values.min() >= 0
    if not is_usable or values.sum() == 0:
        rule = f"{count} finite numbers >= 0, one per draw and not all zero"
        raise ValueError(message("weights", rule, weights))
    return values / values.sum()


def broadcasts_to(shape: Any, target: Any) -> bool:
    """Whether a shape broadcasts to `target` without enlarging it. An unknown length fits any."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    fits = all(size in (1, wanted, None) or wanted is None for size, wanted in pairs)
    return fits and len(shape) <= len(target)


def can_be_equal(first: Any, second: Any) -> bool:
    """Whether two shapes agree in every length that both know. A shape of None fits any."""
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in pairs)


def total_memory() -> int:
    """The bytes that this process may use: the least of the machine's memory and any limits."""
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_process_limits()])


def _unwrap(value: Any) -> Any:
    """A scalar array or eager tensor as a Python number."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _cgroup_limits() -> Iterator[int]:
    """The limits of the process's cgroup and those above it, where Slurm and systemd put them."""
    groups = dict(line.split(":", 2)[1:] for line in _read(_OWN_CGROUPS).splitlines())
    for controller, (root, name) in _CGROUP_LIMITS.items():
        own = PurePosixPath(groups.get(controller, "/").lstrip("/"))
        limits = (_read(root / group / name).strip() for group in (own, *own.parents))
        yield from (int(limit) for limit in limits if limit.isdigit())


def _process_limits() -> Iterator[int]:
    """What is left under `ulimit -v` and `ulimit -d`, which count memory that is only reserved."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(limit - taken, 0)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):  # Only Linux has these files, and it has only some.
        return path.read_text()
    return ""
