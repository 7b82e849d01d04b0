"""Each recipe for a few steps on TFDS's mock data, and the loader on real files. All offline."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import tfp_bdl as bdl
from benchmarks import common
from examples.recipes import (
    augment,
    cyclical,
    iblm,
    loader,
    networks,
    prepare,
    running,
    sde_bnn,
    vsgd,
)
from tests import methods

pytestmark = pytest.mark.slow

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
TRIAL = "--batch-size 4 --steps-per-epoch 2 --image-size 8 --width 0.03 --max-blocks 1 --verbose 0"


def run(recipe, output, flags):
    return recipe.main(["--output", str(output), *TRIAL.split(), *flags.split()])


@pytest.fixture
def mocked():
    with tfds.testing.mock_data(num_examples=8):
        yield


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    if not DEBIAN.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    folder = str(tmp_path_factory.mktemp("tfds"))
    prepare.main(
        ["fashion_mnist", f"--data-dir={folder}", f"--files={DEBIAN}", "--max-examples=32"]
    )
    return folder


@pytest.mark.parametrize(
    ("recipe", "flags", "draws"),
    [
        (cyclical, "--dataset cifar100 --sampler sgld --epochs 2 --cycles 2", 2),
        (cyclical, "--dataset imagenet2012 --epochs 4 --cycles 1", 3),
        (vsgd, "--epochs 1", 1),
        (iblm, "--epochs 1 --num-draws 2", 2),
        (sde_bnn, "--epochs 1 --num-steps 2 --num-draws 2", 2),
    ],
)
def test_a_recipe_trains_stores_and_scores(mocked, tmp_path, capsys, recipe, flags, draws):
    scores = run(recipe, tmp_path, flags)
    assert json.loads((tmp_path / "scores.json").read_text()) == scores
    assert [np.isfinite(found["nll"]) for found in scores.values()] == [True]
    assert len(bdl.Posterior.load(tmp_path / "samples")) == draws
    assert "Published by the method's authors, not measured here" in capsys.readouterr().out


def test_the_corrupted_sets_with_a_tpus_settings_on_two_cpu_replicas(mocked, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "make_strategy", lambda *_: methods.mirrored(2))
    flags = "--strategy tpu --steps-per-execution 2 --dataset cifar10 --epochs 1 --num-steps 2"
    scores = run(sde_bnn, tmp_path, f"{flags} --num-draws 2 --severities 1 5 --corruptions fog")
    assert list(scores) == ["cifar10", "cifar10_corrupted/fog_1", "cifar10_corrupted/fog_5"]
    assert all(np.isfinite(found["nll"]) for found in scores.values())
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    configs = tfds.builder_cls("cifar10_corrupted").builder_configs
    assert {f"{name}_1" for name in sde_bnn.CORRUPTIONS} <= configs.keys()


@pytest.mark.parametrize(
    ("name", "side", "classes", "count"),
    [("resnet18", 32, 10, 11_173_962), ("resnet50", 224, 1000, 25_557_032)],
)
def test_the_resnets_have_their_known_sizes(name, side, classes, count):
    model = getattr(networks, name)((side, side, 3), classes, networks.Size())
    assert sum(np.prod(variable.shape) for variable in model.trainable_weights) == count


@pytest.mark.parametrize("name", ["convmixer", "resnext18"])
def test_vsgds_other_networks_run(name):
    model = getattr(networks, name)((8, 8, 3), 5, networks.Size(0.03, 2))
    assert np.isfinite(model(np.ones((2, 8, 8, 3)))).sum() == 2 * 5


def test_the_loader_gives_the_real_images_in_an_order_that_resumes(fashion):
    images = loader.Images("fashion_mnist", fashion)
    assert (images.num_data, images.num_classes, images.shape) == (32, 10, (28, 28, 1))
    first, second, third = images.train(32, 1, seed=0).take(3).as_numpy_iterator()
    np.testing.assert_equal(
        next(images.train(32, 1, seed=0, initial_epoch=2).as_numpy_iterator()), third
    )
    assert first[1].tolist() != second[1].tolist()

    splits = common.load_fashion_mnist(DEBIAN, validation=False)
    for (x, y), (real_x, real_y) in zip((first, next(iter(images.test(32)))), splits, strict=True):
        found, real = (np.argsort(np.sum(part, (1, 2, 3))) for part in (x, real_x[:32]))
        np.testing.assert_allclose(np.take(x, found, 0), real_x[real], atol=1e-5)
        np.testing.assert_array_equal(np.take(y, found), real_y[real])


def test_a_recipe_resumes_on_real_data(fashion, tmp_path):
    flags = f"--dataset fashion_mnist --data-dir {fashion} --samples-per-cycle 1"
    run(cyclical, tmp_path, f"{flags} --epochs 1 --cycles 1")
    for output in (tmp_path, tmp_path / "alone"):
        run(cyclical, output, f"{flags} --epochs 2 --cycles 2")
    resumed, alone = (bdl.Posterior.load(p / "samples") for p in (tmp_path, tmp_path / "alone"))
    assert resumed.steps == [2, 4]
    np.testing.assert_array_equal(methods.all_weights(resumed), methods.all_weights(alone))


@pytest.mark.parametrize("view", [augment.shift_and_flip, augment.zoom_and_flip])
def test_an_augmentation_is_a_function_of_its_seed(view):
    image = tf.reshape(tf.range(3 * 32**2, dtype=tf.float32), (32, 32, 3))
    views = [view(image, 8, tf.constant([0, seed])).numpy() for seed in (0, 0, 1, 2, 3, 4, 5)]
    assert [found.shape for found in views] == 7 * [(8, 8, 3)]
    assert len({found.tobytes() for found in views}) == 6


def test_a_missing_set_says_how_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match=f"recipes.prepare cifar100 --data-dir {tmp_path}"):
        run(vsgd, tmp_path, f"--data-dir {tmp_path}")
    with pytest.raises(loader.MissingDatasetError, match=r"ILSVRC2012_img_train\.tar"):
        loader.Images("imagenet2012", tmp_path)
    with pytest.raises(ValueError, match="must be one of"):
        loader.Images("cifar", tmp_path)
