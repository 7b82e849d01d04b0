"""Opens a prepared set: arrays on disk if there are any, and otherwise TFDS's files."""

import importlib.util
from pathlib import Path

from examples.recipes import arrays, sources


def open_images(name, data_dir=None, *, side=None):
    """`name` is a set's name, or the path of an `.npz` file."""
    is_path = name.endswith(".npz")
    path = Path(name) if is_path else sources.array_file(name, data_dir)
    base = name.partition("/")[0]
    if path.is_file():
        return arrays.Images(path, None if is_path else sources.SOURCES.get(base), side=side)
    if is_path or base not in sources.IN_TFDS:
        raise sources.DatasetError(
            f"There is no file {path}. `python -m examples.recipes.prepare --help` says how to "
            f"make one, and TFDS provides {list(sources.IN_TFDS)}."
        )
    require_tfds(f"There is no file {path}")
    from examples.recipes import streaming

    return streaming.Images(name, data_dir, side=side)


def require_tfds(reason):
    if not all(map(importlib.util.find_spec, ("tensorflow", "tensorflow_datasets"))):
        raise sources.DatasetError(
            f"{reason}, and TFDS needs `pip install tensorflow tensorflow-datasets`. To do without "
            "it, see --files and --arrays in `python -m examples.recipes.prepare --help`."
        )
