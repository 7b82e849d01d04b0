"""Each recipe for a few steps on arrays, on either backend."""

import itertools
import json

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from examples.recipes import (
    comparing,
    cyclical,
    devices,
    iblm,
    networks,
    running,
    scaling,
    sde_bnn,
    vsgd,
)
from tests import methods
from tests.backends import ON_JAX, only_tensorflow

pytestmark = pytest.mark.slow

TRIAL = "--batch-size 4 --steps-per-epoch 2 --image-size 8 --width 0.03 --max-blocks 1 --verbose 0"


def run(recipe, output, flags):
    return recipe.main(["--output", str(output), *TRIAL.split(), *flags.split()])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Flags that find random images under the names of the recipes' own sets."""
    folder, rng = tmp_path_factory.mktemp("arrays"), np.random.default_rng(0)
    (folder / "cifar10_corrupted").mkdir()
    for name in ("cifar10", "cifar10_jpeg", "cifar100", "cifar10_corrupted/fog_1"):
        x, y = rng.integers(256, size=(23, 8, 8, 3), dtype=np.uint8), np.arange(23) % 3
        np.savez(folder / name, x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])
    return f"--data-dir {folder}"


@pytest.fixture
def two_replicas(monkeypatch):
    if ON_JAX:
        monkeypatch.setattr(keras.distribution, "list_devices", lambda *_: ["cpu:0", "cpu:1"])
    else:
        monkeypatch.setattr(devices, "make_strategy", lambda *_: methods.mirrored(2))
    yield
    keras.distribution.set_distribution(None)


def test_a_recipe_trains_stores_and_scores_on_two_replicas(data, tmp_path, capsys, two_replicas):
    scores = run(vsgd, tmp_path, f"{data} --epochs 1 --strategy mirrored")
    assert json.loads((tmp_path / "scores.json").read_text()) == scores
    assert np.isfinite(scores["cifar100"]["nll"])
    assert len(bdl.Posterior.load(tmp_path / "samples")) == 1
    assert "error 29.9%" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="multiple of the 2 replicas"):
        run(vsgd, tmp_path, f"{data} --batch-size 3 --strategy mirrored")


def test_the_corrupted_sets_with_a_tpus_settings_on_two_replicas(data, tmp_path, two_replicas):
    flags = "--strategy tpu --steps-per-execution 2 --dataset cifar10 --epochs 1 --num-steps 2"
    scores = run(
        sde_bnn, tmp_path, f"{data} {flags} --num-draws 2 --severities 1 --corruptions fog"
    )
    assert list(scores) == ["cifar10", "cifar10_corrupted/fog_1"]
    assert all(np.isfinite(found["nll"]) for found in scores.values())
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert len(bdl.Posterior.load(tmp_path / "samples")) == 2


def test_a_recipe_resumes_exactly(data, tmp_path):
    flags = f"{data} --samples-per-cycle 1"
    run(cyclical, tmp_path, f"{flags} --epochs 1 --cycles 1")
    for output in (tmp_path, tmp_path / "alone"):
        run(cyclical, output, f"{flags} --epochs 2 --cycles 2")
    resumed, alone = (bdl.Posterior.load(p / "samples") for p in (tmp_path, tmp_path / "alone"))
    assert resumed.steps == [2, 4]
    np.testing.assert_array_equal(methods.all_weights(resumed), methods.all_weights(alone))


def test_starts_are_compared_by_time(data, tmp_path, capsys):
    flags = f"{data} --dataset cifar10_jpeg --compare --starts MAP --epochs 2 --num-draws 2"
    rows = run(iblm, tmp_path, flags)["methods"]
    ours, theirs = (np.array(rows[name]["runs"][0]["curve"]) for name in ("I-BLM", "MAP"))
    assert ours[:, 0].tolist() == [0, 1, 2]
    assert 0 < ours[0, 1] == theirs[0, 1] < theirs[1, 1] < theirs[2, 1]
    assert "never comparable" in capsys.readouterr().out


def test_minutes_shrink_a_comparison_and_a_second_run_keeps_the_plan(data, tmp_path, monkeypatch):
    argv = f"--output {tmp_path} {data} --batch-size 2 --max-blocks 1 --verbose 0 --minutes".split()
    results = vsgd.main([*argv, "0.001"])
    assert list(results["methods"]) == ["VSGD", "Adam"]
    smallest = {"examples": 8, "side": 4, "width": 1 / 8, "epochs": 1, "steps": 4}
    assert results["size"] == smallest | {"dataset": "cifar100"}
    monkeypatch.delattr(running.Run, "train_and_score")
    assert vsgd.main([*argv, "0.001"]) == results
    with pytest.raises(SystemExit, match=r"has a run of 0\.001 minutes"):
        vsgd.main([*argv, "5"])


def test_a_method_that_diverges_is_named_and_left_out(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(vsgd.OPTIMIZERS, "VSGD", (keras.optimizers.SGD, 1e38))
    monkeypatch.delitem(vsgd.OPTIMIZERS, "Adam")
    monkeypatch.setitem(vsgd.PUBLISHED, "vgg16", [[70.1]])
    assert run(vsgd, tmp_path, f"{data} --epochs 2 --compare")["methods"]["VSGD"]["runs"] == [
        {"scores": None}
    ]
    assert "a run diverged: VSGD" in capsys.readouterr().out


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    ("name", "cycle", "sampling", "every", "temperature"),
    [
        ("cSGHMC", 50, 3, 1, 1 / 8),
        ("SGHMC", 200, 48, 4, 1 / 8),
        ("snapshots", 50, 1, 1, 0),
        ("SGD", 200, 1, 1, 0),
    ],
)
def test_the_cyclical_methods_differ_in_cycles_and_noise(
    data, tmp_path, monkeypatch, name, cycle, sampling, every, temperature
):
    def stop(_, collector):
        raise Stop(collector)

    monkeypatch.setattr(running.Run, "fit", stop)
    args = cyclical.parse(f"--output {tmp_path} {data} {TRIAL} --train-examples 8".split())
    recipe = cyclical.make_recipe(args)
    one = running.Run(running.Experiment(recipe, args), args)
    with pytest.raises(Stop) as stopped:
        one.train_and_score(next(method for method in recipe.methods if method.name == name))
    config = one.model.optimizer.get_config()
    schedule = bdl.schedules.Cyclical(**config["learning_rate"]["config"])
    assert (schedule.steps_per_cycle, stopped.value.args[0].every) == (2 * cycle, 2 * every)
    assert schedule.steps_per_cycle - schedule.exploration_steps == 2 * sampling
    assert (config["num_data"], config["temperature"]) == (8, temperature)
    assert config["prior"]["config"]["scale"] == pytest.approx((5e-4 * 8) ** -0.5)


def test_rates_are_tuned_without_the_test_images(data, tmp_path, monkeypatch, capsys):
    seen = []

    def pretend(one, method):
        rate, tested = one.args.learning_rate, sum(len(y) for _, y in one.data.test(4))
        seen.append((method.name, one.args.output.name[:4], one.num_data, tested))
        if rate > 1:
            raise FloatingPointError
        accuracy = 0.5 - abs(np.log(rate / (0.2 if method.name == "SGD" else 0.5))) / 10
        accuracy += one.args.seed % 2 * (method.name == "SGHMC") / 50
        return {"scores": {"cifar10": {"accuracy": accuracy, "nll": 1, "ece": 0}}, "draws": 1}

    monkeypatch.setattr(running.Run, "train_and_score", pretend)
    rows = run(cyclical, tmp_path, f"{data} --compare --tune 3 --seeds 2")["methods"]
    assert [row["rate"] for row in rows.values()] == [0.5, 0.2, 0.5, 0.2]
    assert seen[:6] == [("snapshots", "rate", 15, 1)] * 3 + [("SGD", "rate", 15, 1)] * 3
    assert seen[6:] == 2 * [(name, "seed", 16, 7) for name in rows]
    assert "| 8.16 ± 1.00 " in capsys.readouterr().out  # SGHMC's gaps are 9.16 and 7.16.


def test_a_search_strides_past_the_best_rate_and_then_looks_closer():
    tried = comparing.search(lambda rate: -abs(np.log(rate / 3.5)), 1.0, trials=5)
    assert list(tried) == [0.4, 1.0, 2.5, 3.95, 6.25]


@pytest.mark.parametrize(
    ("seconds", "expected"), [(1e5, (200, None)), (500, (48, None)), (200, (40, 8)), (0, (4, 8))]
)
def test_less_time_cuts_the_epochs_and_then_the_examples(data, tmp_path, seconds, expected):
    args = cyclical.parse(f"--output {tmp_path} {data} --batch-size 2".split())
    recipe = cyclical.make_recipe(args)
    full = running.Run(running.Experiment(recipe, args), args)
    found = scaling.lengths(recipe, full, scaling.Cost(step=1, fixed=0, draws=12), seconds)
    assert (found["epochs"], found["train_examples"]) == expected


@pytest.mark.parametrize(
    ("name", "side", "classes", "count"),
    [("resnet18", 32, 10, 11_173_962), ("resnet50", 224, 1000, 25_557_032)],
)
def test_the_resnets_have_their_known_sizes(name, side, classes, count):
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(networks, name)((side, side, 3), classes, networks.Size())
    assert sum(np.prod(variable.shape) for variable in model.trainable_weights) == count


def test_the_mean_field_vgg_has_the_authors_layers():
    with keras.StatelessScope(initialize_variables=False):
        model = networks.mean_field_vgg16((32, 32, 3), 10, networks.Size(), num_data=50_000)
    shapes = [tuple(layer.kernel.shape) for layer in model.layers if layer.weights]
    widths = itertools.pairwise([3, 32, 32, 64, 64, 128, 128, *[256] * 6])
    assert shapes == [*((3, 3, *pair) for pair in widths), (256, 10)]


@only_tensorflow  # On JAX, calling them eagerly compiles each operation.
@pytest.mark.parametrize("name", ["convmixer", "resnext18"])
def test_vsgds_other_networks_run(name):
    model = getattr(networks, name)((8, 8, 3), 5, networks.Size(0.03, 2))
    assert np.isfinite(model(np.ones((2, 8, 8, 3)))).sum() == 2 * 5


def test_a_figure_shows_each_seeds_error():
    pytest.importorskip("matplotlib")
    from examples.recipes import figures

    runs = [{"scores": {"set": {"accuracy": accuracy, "nll": 1}}} for accuracy in (0.5, 0.75)]
    for more, tried in (({}, None), ({}, {"0.1": 0.5}), ({"curve": [[0, 1, 2], [1, 2, 1]]}, None)):
        row = {"runs": [each | more for each in runs], "tried": tried}
        _, errors = figures.draw({"size": {"dataset": "set"}, "methods": {"ours": row}}).axes
        assert errors.lines[0].get_xdata().tolist() == [50, 25]
