"""Whether two runs are the same run: the one comparison behind resuming, backups and loading.

A run's identity is a dict of JSON. Its `model` is an outline, and its `data` and `validation_data`
are fingerprints. What only one of two identities has is passed over, since releases of this library
and of Keras add settings.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tfp_bdl._base.warning import warn
from tfp_bdl._data import fingerprint

Identity: TypeAlias = Mapping[str, Any]

_DATA = ("data", "validation_data")
_MOST_TO_NAME = 4


def change_between(old: Identity, new: Identity) -> str | None:
    """What differs, in words; None if nothing does."""
    changes = []
    for name in (name for name in new if name in old):
        if name in _DATA and old[name] is not None and new[name] is not None:
            parts = fingerprint.differences(old[name], new[name])
            changes += [f"`{name}` differs in the {' and the '.join(parts)}"] * bool(parts)
        elif name in _DATA:
            changes += [f"only one has `{name}`"] * (old[name] != new[name])
        elif isinstance(old[name], dict | list) and isinstance(new[name], dict | list):
            changes += [f"in `{name}`, {each}" for each in _changes(old[name], new[name], "")][:2]
        else:
            changes += _changes(old[name], new[name], name)
    return "; ".join(list(dict.fromkeys(changes))[:_MOST_TO_NAME]) or None


def warn_of_unknown_data(old: Identity, new: Identity, place: Any) -> None:
    """Called as a run carries on."""
    if "data" in old and not fingerprint.can_tell(old["data"], new["data"]):
        warn(
            f"The run in {place} carries on, but its data cannot be compared with this data, which "
            "is a generator, or is too large to read for so short a run. If the data is new, use a "
            "new directory."
        )


def _changes(old: Any, new: Any, key: str, owner: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("class_name") != new.get("class_name"):
            yield f"{owner}{_shown(old)} became {_shown(new)}"
            return
        owner = f"{old['class_name']}'s " if "class_name" in old else owner
        for name in (name for name in old if name in new):
            yield from _changes(old[name], new[name], key if name == "config" else name, owner)
    elif isinstance(old, list) and isinstance(new, list) and _are_nests(old + new):
        if len(old) != len(new):
            yield f"{owner}{len(old)} {key or 'entries'} became {len(new)}"
            return
        for pair in zip(old, new, strict=True):
            yield from _changes(*pair, key, owner)
    elif old != new and repr(old) != repr(new):  # NaN is not equal to itself.
        yield f"{owner}{key}{'=' * bool(key)}{_shown(old)} became {_shown(new)}"


def _are_nests(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)


def _shown(value: Any) -> str:
    if isinstance(value, dict) and "class_name" in value:
        return str(value["class_name"])
    return repr(value) if isinstance(value, str) and len(value) < 80 else reprlib.repr(value)
