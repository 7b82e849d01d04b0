"""Makes a set ready, once, before a recipe runs.

By default TFDS downloads it. With --files or --arrays it becomes DATA_DIR/NAME.npz, which the
recipes read without TensorFlow. That file holds x_train, y_train, x_test and y_test: square uint8
images and integer labels.
"""

import argparse
import gzip
import io
import sys
from pathlib import Path

import numpy as np

from examples.recipes import arrays, loader, sources


def read_idx(folder, limit):
    """MNIST's own format: four gzipped files."""

    def read(name, header):
        with gzip.open(folder / f"{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    for part in ("train", "t10k"):
        yield read(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1)[:limit]
        yield read(f"{part}-labels-idx1", 8)[:limit]


def read_jpegs(path, limit):
    """An `.npz` of JPEG files end to end, with their lengths and labels."""
    from PIL import Image

    with np.load(path) as file:
        for part in ("train", "test"):
            ends = np.cumsum(file[f"{part}_sizes"][:limit], dtype=np.int64)
            jpegs = np.split(file[f"{part}_bytes"], ends)[:-1]
            yield np.stack([Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in jpegs])
            yield file[f"{part}_y"][:limit]


READERS = {"mnist": read_idx, "fashion_mnist": read_idx, sources.JPEG_COPY: read_jpegs}


def download(name, data_dir, limit):
    loader.require_tfds("There are no --files")
    import tensorflow_datasets as tfds

    from examples.recipes import streaming

    builder = streaming.builder_of(name, data_dir)
    config = tfds.download.DownloadConfig(try_download_gcs=False, max_examples_per_split=limit)
    builder.download_and_prepare(download_config=config)
    return builder


def read_tfds(builder):
    for split in ("train", "test"):
        yield from arrays.gather(builder.as_dataset(split, as_supervised=True).batch(1000))


def save(path, parts):
    """A kill leaves no half-written file under the set's name."""
    contents = dict(zip(arrays.KEYS, parts, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial.npz")
    np.savez(partial, **contents)
    partial.replace(path)


def prepare(name, args):
    path = sources.array_file(name, args.data_dir)
    if (args.files or args.arrays) and path.exists():
        print(f"{path} exists, and is left as it is. Delete it to prepare it again.")
    elif args.files:
        save(path, READERS[name](args.files, args.max_examples))
    else:
        builder = download(name, args.data_dir, args.max_examples)
        if args.arrays:
            save(path, read_tfds(builder))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="+", help="such as cifar10, cifar10_jpeg or cifar10_corrupted/fog_3")
    add("--data-dir", help="default: TFDS's own")
    add("--files", type=Path, help="a folder of MNIST's idx .gz files, or the .npz of JPEGs")
    add("--arrays", action="store_true", help="also copy what TFDS downloads to an .npz file")
    add("--max-examples", type=int, help="of each split, for a trial")
    args = parser.parse_args(argv)
    if args.files and not set(args.names) <= READERS.keys():
        parser.error(f"--files is only for {', '.join(READERS)}")
    if not args.files and sources.JPEG_COPY in args.names:
        parser.error(f"{sources.JPEG_COPY} needs --files")
    if args.arrays and not set(args.names) <= {*READERS, "cifar10", "cifar100"}:
        parser.error("--arrays is not for ImageNet or the corrupted sets")
    try:
        for name in args.names:
            prepare(name, args)
    except (sources.DatasetError, FileNotFoundError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
