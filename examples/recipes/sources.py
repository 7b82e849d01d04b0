"""The sets that the recipes know, and where a prepared one is found."""

import dataclasses
import os
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Source:
    """How a set is used. Its pixels' means and deviations are on a scale of 0 to 1."""

    side: int
    mean: tuple[float, ...]
    stddev: tuple[float, ...]
    augmentation: str | None = None  # "shift" or "zoom". Either also mirrors.
    test_split: str = "test"
    parts: int = 1  # A set that is too large to shuffle whole is read in parts, in a random order.


_CIFAR10 = Source(32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010), "shift")
IN_TFDS = {
    "mnist": Source(28, (0.1307,), (0.3081,)),
    "fashion_mnist": Source(28, (0.286,), (0.353,)),
    "cifar10": _CIFAR10,
    "cifar10_corrupted": _CIFAR10,
    "cifar100": Source(32, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761), "shift"),
    "imagenet2012": Source(
        side=224,
        mean=(0.485, 0.456, 0.406),
        stddev=(0.229, 0.224, 0.225),
        augmentation="zoom",
        test_split="validation",
        parts=32,
    ),
}
JPEG_COPY = "cifar10_jpeg"
SOURCES = IN_TFDS | {JPEG_COPY: _CIFAR10}


class DatasetError(Exception):
    """A set is missing or malformed. The message says what to do."""


def largest_shift(side):
    """In pixels: CIFAR's usual 4, or the same share of another size."""
    return max(1, side // 8)


def original_of(name):
    """The set whose published figures are shown beside a run on this one."""
    return "cifar10" if name == JPEG_COPY else name


def array_file(name, data_dir=None):
    root = data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    return Path(root).expanduser() / f"{name}.npz"
