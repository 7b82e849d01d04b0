"""Running a script again carries its chain on exactly, and no two runs share a store."""

import contextlib
import random
import resource
import warnings

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems, processes, scripts
from tests.methods import SIZE, X, Y
from tfp_bdl import Posterior
from tfp_bdl.callbacks import BackupAndRestore, SampleCollector
from tfp_bdl.optimizers import SGLD

STOCK, SAMPLER = keras.callbacks.BackupAndRestore, methods.OPTIMIZERS["SGHMC"]


class Interruption(BaseException):
    pass


def interrupt(*_, **__):
    raise Interruption


def at_step(step, action=interrupt):
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: (
            callback.model.optimizer.iterations.numpy() == step and action()
        )
    )
    return callback


def script(
    folder,
    *extra,
    backup=BackupAndRestore,
    optimizer=lambda: keras.optimizers.SGD(methods.CYCLES, momentum=0.9),
    replicas=None,
    seed=0,
    data=lambda batches: batches,
    steps_per_epoch=None,
    **options,
):
    """Five epochs of three steps. The `extra` callbacks come between backup and collector.

    A stock optimizer is the default, because it has nothing to compile.
    """
    keras.utils.set_random_seed(seed)
    with methods.mirrored(replicas).scope() if replicas else contextlib.nullcontext():
        model = methods.compiled(optimizer())
    collector = SampleCollector(**{"every": 1, "directory": folder / "samples", **options})
    callbacks = [backup(str(folder / "backup")), *extra, collector]
    batches = data(bdl.batches(X, Y, batch_size=8))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if problems.IS_OLD_KERAS:  # It says so whenever data of unknown length ends.
            warnings.filterwarnings("ignore", "Your input ran out of data")
        problems.fit(model, batches, epochs=5, callbacks=callbacks, steps_per_epoch=steps_per_epoch)
    return collector.posterior


def assert_same_samples(found, expected):
    assert (found.steps, found.cycles) == (expected.steps, expected.cycles)
    np.testing.assert_array_equal(methods.all_weights(found), methods.all_weights(expected))


@pytest.mark.slow
def test_a_run_killed_at_ten_random_moments_ends_as_one_left_alone(tmp_path):
    killed, alone, rng = tmp_path / "killed", tmp_path / "alone", random.Random(0)
    killed.mkdir()
    for _ in range(10):
        moment = rng.randrange(5, 28)
        assert processes.run(scripts.sample_until_killed, killed, moment) == processes.KILLED
        if list(killed.glob("samples/*/draw-*")):
            assert np.isfinite(methods.all_weights(Posterior.load(killed / "samples"))).all()
    assert BackupAndRestore(killed / "backup").initial_epoch > 5
    assert {"step", "mid-write", "os.rename"} <= set((killed / "kills.txt").read_text().split())
    for folder in (killed, alone):
        assert processes.run(scripts.sample_until_killed, folder) == 0
    assert_same_samples(*(Posterior.load(folder / "samples") for folder in (killed, alone)))
    np.testing.assert_equal(*(dict(np.load(folder / "end.npz")) for folder in (killed, alone)))
    assert len(list(killed.glob("samples/chain-*/*"))) == 2 + 11


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        pytest.param([8], {"backup": STOCK, "replicas": 2}, id="replicas"),
        pytest.param(
            [2, 11],
            {"backup": STOCK, "optimizer": methods.OPTIMIZERS["VSGD"]},
            id="before any backup, with an optimizer that has no seed",
        ),
        pytest.param(
            [5],
            {"burn_in": 6, "max_samples": 3, "backup": STOCK, "optimizer": SAMPLER},
            id="before any sample",
        ),
        pytest.param(
            [6],
            {"data": lambda batches: batches.repeat(), "steps_per_epoch": 4},
            id="epochs that end inside a pass",
        ),
        pytest.param(
            [12],
            {"data": problems.of_unknown_length, "max_samples": 3},
            id="thinning a run of unknown length",
            marks=pytest.mark.skipif(
                problems.IS_OLD_KERAS, reason="its own optimizers count a step where data ends"
            ),
        ),
        pytest.param(
            [12],
            {"data": problems.of_unknown_length, "optimizer": SAMPLER},
            id="a sampler's run of unknown length",
        ),
    ],
)
def test_an_interrupted_run_carries_on(tmp_path, steps, options):
    for step in steps:
        with pytest.raises(Interruption):
            script(tmp_path, at_step(step), **options)
    assert_same_samples(script(tmp_path, **options), script(tmp_path / "alone", **options))


def test_a_script_may_give_the_data_its_epoch_itself(tmp_path):
    def data(folder):
        epoch = BackupAndRestore(folder / "backup").initial_epoch
        return lambda _: bdl.batches(X, Y, batch_size=8, initial_epoch=epoch)

    with pytest.raises(Interruption):
        script(tmp_path, at_step(8), data=data(tmp_path))
    found, expected = (script(folder, data=data(folder)) for folder in (tmp_path, tmp_path / "a"))
    assert_same_samples(found, expected)


def test_a_kill_between_the_backup_and_the_epochs_sample_loses_nothing(tmp_path):
    options = {"every": None, "optimizer": lambda: SGLD(0.1, num_data=SIZE)}
    for last in (0, 4):
        stop = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, _, last=last: epoch == last and interrupt()
        )
        with pytest.raises(Interruption):
            script(tmp_path, stop, **options)
    resumed = script(tmp_path, **options)
    assert resumed.steps == [3, 6, 9, 12, 15]
    assert_same_samples(resumed, script(tmp_path / "alone", **options))


@pytest.mark.parametrize("name", ["local", "sde"])
def test_a_variational_model_resumes_with_its_noise_its_start_and_its_annealing(tmp_path, name):
    def train(folder, *extra):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([*methods.RANDOM_LAYERS[name](), keras.layers.Dense(3)])
        model.compile("adam", bdl.likelihoods.Categorical())
        data = bdl.batches(X, Y, batch_size=8)
        callbacks = [bdl.callbacks.KLAnnealing(8), BackupAndRestore(folder), *extra]
        callbacks += [bdl.callbacks.IBLM(data)] if name == "local" else []
        problems.fit(model, data, epochs=3, callbacks=callbacks)
        return model.get_weights()

    with pytest.raises(Interruption):
        train(tmp_path, at_step(5))
    np.testing.assert_equal(train(tmp_path), train(tmp_path / "alone"))


def test_a_finished_run_is_not_trained_again_and_other_runs_are_refused(tmp_path):
    first = script(tmp_path)
    assert_same_samples(script(tmp_path, at_step(15), at_step(1)), first)
    with pytest.raises(FileExistsError, match=r"`backup_dir` must be new.*momentum=0.9 became 0.5"):
        script(tmp_path, optimizer=lambda: keras.optimizers.SGD(methods.CYCLES, momentum=0.5))
    (tmp_path / "backup" / "backup.npz").unlink()
    for change in ({"seed": 1}, {"data": lambda batches: batches.map(lambda x, y: (-x, y))}):
        with pytest.raises(FileExistsError, match="another run"):
            script(tmp_path, backup=STOCK, **change)
    assert_same_samples(Posterior.load(tmp_path / "samples"), first)


def test_a_later_fit_starts_at_its_own_epoch_and_one_cut_short_is_not_backed_up(tmp_path):
    model, data = methods.compiled("sgd"), bdl.batches(X, Y, batch_size=8)
    stop = at_step(5, lambda: setattr(model, "stop_training", True))
    problems.fit(model, data, epochs=3, callbacks=[BackupAndRestore(tmp_path), stop])
    model.optimizer.learning_rate = 0.5  # As a callback may have.
    backup = BackupAndRestore(tmp_path, delete_checkpoint=True)
    assert backup.initial_epoch == 1
    assert problems.fit(model, data, epochs=3, callbacks=[backup]).epoch == [1, 2]
    assert (backup.initial_epoch, model.optimizer.iterations.numpy()) == (0, 9)
    assert problems.fit(model, data).epoch == [0]


def test_backups_that_would_lose_samples_are_refused(tmp_path):
    with pytest.raises(ValueError, match="save_freq=2"):
        script(tmp_path, backup=lambda path: STOCK(path, save_freq=2))
    with pytest.raises(ValueError, match="`directory` must be outside the backup's"):
        script(tmp_path, backup=STOCK, directory=tmp_path / "backup" / "samples")
    with pytest.raises(ValueError, match="`directory` must be given if the run is backed up"):
        script(tmp_path, directory=None)
    with pytest.raises(Interruption):
        script(tmp_path, at_step(5))
    with pytest.raises(FileNotFoundError, match=r"restored at step 3.*does not hold"):
        script(tmp_path, directory=tmp_path / "elsewhere")


@pytest.mark.slow
def test_a_live_run_keeps_other_writers_out_but_not_readers(tmp_path):
    samples, seen = tmp_path / "samples", []

    def intrude():
        seen.append(Posterior.load(samples))
        with pytest.raises(FileExistsError, match="Another run is writing"):
            script(tmp_path)
        with pytest.raises(FileExistsError, match="Another run is writing"):
            Posterior.from_model(problems.dense(), num_draws=1).save(samples, overwrite=True)
        keras.utils.set_random_seed(0)

    def start_another_process():
        assert processes.run(scripts.collect_into, samples) == 1

    # At step 1 there is no sample yet, so only the lock can stop the other process.
    posterior = script(tmp_path, at_step(1, start_another_process), at_step(5, intrude))
    assert (seen[0].steps, len(posterior)) == ([3, 4], 7)


def test_after_a_full_disk_the_same_script_carries_on_and_chains_merge(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        # The system itself then refuses writes, part of the way into a file.
        fill = at_step(7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1])))
        with pytest.raises(OSError, match=r"Could not write .*draw-0+7.npz.*intact"):
            script(tmp_path, fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = Posterior.load(tmp_path / "samples")
    resumed, other = script(tmp_path), script(tmp_path / "other", seed=1)
    assert_same_samples(resumed[:2], kept)
    assert resumed.steps == other.steps

    stores = [tmp_path / "samples", tmp_path / "other" / "samples"]
    Posterior.merge(map(Posterior.load, stores)).save(tmp_path / "merged")
    assert Posterior.load(tmp_path / "merged").chains == 7 * kept.chains[:1] + other.chains
    assert kept.chains[0] != other.chains[0]
