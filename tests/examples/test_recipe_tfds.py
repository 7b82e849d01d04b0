"""The recipes on TFDS: its mock data, and files that are written here. All offline."""

import numpy as np
import pytest

import tfp_bdl as bdl
from examples.recipes import arrays, cyclical, iblm, loader, prepare, sde_bnn, sources
from tests.examples.test_recipes import run

tfds = pytest.importorskip("tensorflow_datasets")

pytestmark = pytest.mark.slow


@pytest.fixture
def mocked():
    with tfds.testing.mock_data(num_examples=8):
        yield


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Real files of TFDS. Each of the 32 images is filled with its number."""
    folder = tmp_path_factory.mktemp("tfds")
    examples = [
        (i, {"image": np.full((28, 28, 1), i, np.uint8), "label": i % 10}) for i in range(32)
    ]
    with pytest.MonkeyPatch.context() as patch:
        splits = {"train": iter(examples), "test": iter(examples[:5])}
        patch.setattr(tfds.builder_cls("mnist"), "_split_generators", lambda *_: splits)
        prepare.main(["mnist", f"--data-dir={folder}", "--arrays"])
    (folder / "mnist.npz").rename(folder / "copy.npz")
    return folder


def numbers(batches):
    return np.rint((arrays.gather(batches)[0][:, 0, 0, 0] * 0.3081 + 0.1307) * 255).tolist()


@pytest.mark.parametrize(
    ("recipe", "flags", "draws"),
    [
        (cyclical, "--dataset imagenet2012 --sampler sgld --epochs 4 --cycles 1", 3),
        (iblm, "--epochs 1 --num-draws 2 --augment", 2),
    ],
)
def test_a_recipe_trains_stores_and_scores(mocked, tmp_path, recipe, flags, draws):
    scores = run(recipe, tmp_path, f"{flags} --data-dir {tmp_path}")
    assert [np.isfinite(found["nll"]) for found in scores.values()] == [True]
    assert len(bdl.Posterior.load(tmp_path / "samples")) == draws


def test_the_order_resumes(prepared):
    images = loader.open_images("mnist", prepared)
    assert (images.num_data, images.num_classes, images.shape) == (32, 10, (28, 28, 1))
    first, _, third = np.reshape(numbers(images.train(32, 1, seed=0).take(3)), (3, 32)).tolist()
    assert numbers(images.train(32, 1, seed=0, initial_epoch=2).take(1)) == third != first
    assert sorted(first) == list(range(32))


def test_a_subset_is_apart_from_the_held_out_images(prepared):
    images = loader.open_images("mnist", prepared).subset(24, held_out=8)
    assert sorted(numbers(images.one_pass(8, seed=0)) + numbers(images.test(8))) == list(range(32))


def test_the_copy_as_arrays_has_the_same_examples(prepared):
    with np.load(prepared / "copy.npz") as file:
        values = file["x_train"][:, 0, 0, 0]
        assert (sorted(values), len(file["x_test"])) == (list(range(32)), 5)
        np.testing.assert_array_equal(file["y_train"], values % 10)


@pytest.mark.parametrize("name", ["shift_and_flip", "zoom_and_flip"])
def test_an_augmentation_is_a_function_of_its_seed(name):
    import tensorflow as tf

    from examples.recipes import augment

    view, image = getattr(augment, name), tf.reshape(tf.range(3.0 * 32**2), (32, 32, 3))
    views = [view(image, 32, tf.constant([0, seed])).numpy() for seed in (0, 0, 1, 2, 3, 4, 5)]
    assert [found.shape for found in views] == 7 * [(32, 32, 3)]
    assert len({found.tobytes() for found in views}) == 6


def test_tfds_has_the_corruptions():
    configs = tfds.builder_cls("cifar10_corrupted").builder_configs
    assert {f"{name}_1" for name in sde_bnn.CORRUPTIONS} <= configs.keys()


def test_a_missing_set_says_how_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match=f"recipes.prepare cifar10 --data-dir {tmp_path}"):
        run(cyclical, tmp_path, f"--data-dir {tmp_path}")
    with pytest.raises(sources.DatasetError, match=r"ILSVRC2012_img_train\.tar"):
        loader.open_images("imagenet2012", tmp_path)
