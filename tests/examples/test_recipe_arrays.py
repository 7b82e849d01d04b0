"""Preparing and reading the recipes' arrays, on either backend."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest

from benchmarks import common
from examples.recipes import arrays, loader, prepare, sources

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def save(path, **changes):
    """Each of the 40 images is filled with five times its label, and they are sorted."""
    y = np.arange(40)
    x = np.broadcast_to(5 * y.astype(np.uint8)[:, None, None, None], (40, 8, 8, 3))
    np.savez(path, **{"x_train": x, "y_train": y, "x_test": x[:6], "y_test": y[:6]} | changes)
    return str(path)


def test_an_own_set_is_standardised_by_its_moments_and_not_augmented(tmp_path):
    images = loader.open_images(save(tmp_path / "own.npz"), side=4)
    assert (images.num_data, images.num_classes, images.shape) == (40, 40, (4, 4, 3))
    x, y = arrays.gather(images.one_pass(8, seed=0))
    expected = ((y - y.mean()) / y.std())[:, None, None, None]
    np.testing.assert_allclose(x, np.broadcast_to(expected, x.shape), atol=1e-5)


def test_a_subset_of_sorted_rows_is_mixed_and_apart_from_the_held_out_ones(tmp_path):
    images = loader.open_images(save(tmp_path / "own.npz")).subset(32, held_out=8)
    (_, trained), (_, held_out) = map(arrays.gather, (images.one_pass(8, seed=0), images.test(8)))
    assert sorted([*trained, *held_out]) == list(range(40))
    assert held_out.min() < 32


def test_augmentation_is_a_function_of_the_seed_and_the_epoch(tmp_path):
    save(tmp_path / "cifar10.npz")
    images = loader.open_images("cifar10", tmp_path)

    def two_epochs():
        batches = itertools.islice(images.train(40, 1, seed=3), 2)
        return [np.asarray(x)[np.argsort(y)] for x, y in batches]

    (first, second), again = two_epochs(), two_epochs()
    np.testing.assert_array_equal([first, second], again)
    assert (first != second).any(axis=(1, 2, 3)).sum() > 25


def test_every_shift_and_both_mirrorings_occur():
    image = np.arange(1, 193, dtype=np.uint8).reshape(8, 8, 3)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    found = arrays.shift_and_flip(np.stack([image] * 300), np.random.default_rng(0))
    expected = {crop[:, ::step].tobytes() for crop in crops for step in (1, -1)}
    assert {each.tobytes() for each in found} == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": np.zeros((40, 8, 8, 3))}, "square uint8"),
        ({"x_test": np.zeros((6, 4, 4, 3), np.uint8)}, "different shapes"),
        ({"y_train": np.eye(40, dtype=int)}, "one integer label"),
        ({"y_test": np.full(6, -1)}, "one integer label"),
    ],
)
def test_malformed_arrays_are_refused(tmp_path, changes, message):
    with pytest.raises(sources.DatasetError, match=message):
        loader.open_images(save(tmp_path / "own.npz", **changes))


def test_a_missing_set_says_how_to_get_it(tmp_path):
    for name in ("cifar", "cifar100", "cifar10_jpeg"):
        with pytest.raises(sources.DatasetError, match=r"examples\.recipes\.prepare"):
            loader.open_images(name, tmp_path)


@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_is_prepared_from_its_files(tmp_path):
    prepare.main(f"fashion_mnist --data-dir {tmp_path} --files {DEBIAN} --max-examples 32".split())
    images = loader.open_images("fashion_mnist", tmp_path)
    splits = common.load_fashion_mnist(DEBIAN, validation=False)
    parts = map(arrays.gather, (images.one_pass(8, seed=0), images.test(8)))
    for (x, y), (real_x, real_y) in zip(parts, splits, strict=True):
        found, real = (np.argsort(np.sum(part, (1, 2, 3))) for part in (x, real_x[:32]))
        np.testing.assert_allclose(x[found], real_x[real], atol=1e-5)
        np.testing.assert_array_equal(y[found], real_y[real])


def test_jpegs_are_decoded_and_never_overwritten(tmp_path):
    image, jpegs = pytest.importorskip("PIL.Image"), []
    colours = [(200, 0, 0), (0, 0, 90), (9, 9, 9)]
    for colour in colours:
        image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "JPEG")
        jpegs.append(file.getvalue())
    packed = {"bytes": np.frombuffer(b"".join(jpegs), np.uint8), "sizes": list(map(len, jpegs))}
    packed, source = packed | {"y": [2, 0, 1]}, tmp_path / "cifar10_jpeg.npz"
    np.savez(source, **{f"{part}_{k}": v for part in ("train", "test") for k, v in packed.items()})
    for folder in (tmp_path, tmp_path / "data"):
        prepare.main(f"cifar10_jpeg --files {source} --data-dir {folder} --max-examples 2".split())
    with np.load(tmp_path / "data" / source.name) as file:
        np.testing.assert_allclose(file["x_test"].mean(axis=(1, 2)), colours[:2], atol=2)
        assert file["y_train"].tolist() == [2, 0]
