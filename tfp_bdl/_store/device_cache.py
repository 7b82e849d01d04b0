"""The tensors that posteriors keep on the device from one prediction to the next.

On an accelerator all posteriors share one budget, and the least recently used gives way first.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import Any

from tfp_bdl._backend import devices

_SHARE = 1 / 4  # Of the memory that would be free if no posterior kept anything.

_lock = threading.RLock()
_in_order_of_use: "weakref.WeakValueDictionary[int, DeviceCache]" = weakref.WeakValueDictionary()


class DeviceCache:
    """One posterior's tensors, which are freed with it.

    It never evicts its own: a prediction reads the draws in turn, so it would then find none.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}
        self._num_bytes = 0
        self._is_crowded = False

    def get(self, key: Hashable) -> Any:
        """The entry, or None."""
        with _lock:
            if _in_order_of_use.pop(id(self), None):
                _in_order_of_use[id(self)] = self
            return self._entries.get(key)

    def make_room(self, num_bytes: int, *, is_needed: bool = False) -> bool:
        """Whether so much more may be kept. If so, or if it is needed, others give way to it."""
        with _lock:
            if (free := devices.free_bytes()) is None:
                return True
            others = [each for each in _in_order_of_use.values() if each is not self]
            of_others = sum(each._num_bytes for each in others)  # noqa: SLF001
            left = _SHARE * (free + of_others + self._num_bytes) - self._num_bytes - num_bytes
            fits = left >= 0 and not self._is_crowded
            while others and of_others > left and (fits or is_needed):
                of_others -= others.pop(0)._clear()  # noqa: SLF001
            return fits

    def keep(self, key: Hashable, value: Any, num_bytes: int) -> None:
        with _lock:
            if key not in self._entries:  # Another thread may have read the same draws.
                self._entries[key] = value
                self._num_bytes += num_bytes
            _in_order_of_use[id(self)] = self

    def give_way(self) -> bool:
        """After the device ran out of memory: empties every cache, and keeps no more draws here.

        Returns whether that can help.
        """
        with _lock:
            freed = sum(each._clear() for each in list(_in_order_of_use.values()))  # noqa: SLF001
            can_help, self._is_crowded = freed > 0 and not self._is_crowded, True
            return can_help

    def _clear(self) -> int:
        freed, self._entries, self._num_bytes = self._num_bytes, {}, 0
        _in_order_of_use.pop(id(self), None)
        return freed
