"""Calls of `sample` that several processes share, and a bucket that is a folder underneath."""

import collections
import contextlib
import io
import itertools
import os
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import keras
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import tfp_bdl as bdl
from tests import methods, problems, processes, scripts
from tfp_bdl._backend import replicas
from tfp_bdl._chain import Checkpoint, Loop
from tfp_bdl._inference.chain import RunningChain

X, Y = problems.classification(48)
STEPS = 60  # Of each chain.
OPTIONS = {"chains": 3, "epochs": 20, "batch_size": 16, "temperature": 1, "seed": 3, "verbose": 0}


class FolderSystem(LocalFileSystem):
    """Like SFTP, it shows a half-written file. It calls `watch` at each moment that differs."""

    protocol, watch = "folder", staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("folder://"))

    def get_file(self, source, target, **_):
        Path(target).write_bytes(self.cat_file(source))

    def put_file(self, source, target, **_):
        self._write(target, Path(source).read_bytes())

    def cp_file(self, source, target, **_):
        self._write(target, self.cat_file(source))

    def _write(self, target, content):
        for part in (content[:20], content):
            self.watch()
            Path(target).write_bytes(part)

    def rm_file(self, path):
        self.watch()
        super().rm_file(path)


fsspec.register_implementation("folder", FolderSystem, clobber=True)


def make():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, use_bias=False)])


def sample(model=make, x=X, y=Y, **options):
    options = {"likelihood": bdl.likelihoods.Categorical(), **OPTIONS, **options}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*far from unit scale")
        warnings.filterwarnings("ignore", "Each chain explores")
        return bdl.sample(model, x, y, **options)


def checkpointing_always():
    return mock.patch("tfp_bdl._inference.chain._SECONDS_BETWEEN_CHECKPOINTS", 0)


def with_pilots(script_seed):
    """Nothing but the script's generator seeds its built model, and its call."""
    keras.utils.set_random_seed(script_seed)
    layers = [keras.layers.Dense(16), keras.layers.Dropout(0.1), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    before, (x, y) = model.get_weights(), problems.classification(200)
    options = {"validation_data": (100 * x[48:], y[48:]), "temperature": "auto", "seed": None}
    with _counting_steps() as steps, contextlib.redirect_stdout(io.StringIO()) as printed:
        posterior = sample(model, 100 * X, verbose=1, **options)
    np.testing.assert_equal(model.get_weights(), before)
    return {
        "outputs": posterior.predict_draws(100 * X[:5]),
        "temperature": posterior.settings["temperature"],
        "ids": [draw.chain.id for draw in posterior._draws],
        "optimized": [draw.chain.optimized[0] for draw in posterior._draws],
        "steps": list(steps.values()),
        "printed": printed.getvalue(),
    }


def on_four_devices(folder):
    def note(loop, *arguments, **options):
        result = advance(loop, *arguments, **options)
        used.update(result.total_loss.devices())
        return result

    used, advance = set(), Loop.advance
    with mock.patch.object(Loop, "advance", note):
        np.save(folder / "weights.npy", methods.all_weights(sample(chains=4)))
    assert len(used) == 4


def first_job(folder):
    """It ends with the death of process 1."""
    index = replicas.new_team(None).index
    np.savez(folder / f"pilots-{index}.npz", **with_pilots(index))
    _check_refusals(folder, index)
    _check_stopping(folder, index)
    _sample_until_killed(folder / "disk", is_victim=index == 1)


def second_job(folder):
    """It ends with the death of process 0."""
    index = replicas.new_team(None).index
    with _counting_steps() as steps:
        resumed = sample(directory=folder / "disk", seed=None, max_seconds=600)
    found = {"resumed": methods.all_weights(resumed), "steps": sum(steps.values())}
    np.savez(folder / f"second-{index}.npz", **found)
    _check_what_the_chief_decides(f"folder://{folder}/timed", index)
    _sample_until_killed(f"folder://{folder}/bucket", is_victim=index == 0)


def sample_in_step(directory, *, is_chief):
    """Two chains, which both workers leave in the second one's middle, and then resume."""

    def stop(*_, **__):
        steps.append(None)
        if len(steps) == 2 * STEPS - 3:
            raise MemoryError

    steps, stopper = [], keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    options = {"directory": directory, "chains": 2, "callbacks": [stopper]}
    with checkpointing_always(), pytest.raises(MemoryError):
        sample(**options)
    written, write = [], Checkpoint.write
    spy = mock.patch.object(Checkpoint, "write", lambda *a: (written.append(a[0].path), write(*a)))
    with spy:
        posterior = sample(**options)
    assert len(steps) <= 2 * STEPS + 1
    assert {path.is_relative_to(directory) for path in written} == {is_chief}
    return methods.all_weights(posterior)


def jax_worker(folder):
    index = replicas.new_team(None).index
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    np.save(folder / f"{index}.npy", sample_in_step(folder / "run", is_chief=index == 0))
    with pytest.raises(ValueError, match="`batch_size` must be a multiple of the 4 devices"):
        sample(batch_size=6)
    with pytest.raises(ValueError, match="not those of a generator"):
        sample(x=itertools.repeat((X, Y)), y=None, num_data=len(X), batch_size=None, epochs=60)
    # Neither the rows nor the held-out rows divide. The chief alone makes the closing line.
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(3)]
    model, history = keras.Sequential([keras.Input((4,)), *layers]), keras.callbacks.History()
    keras.utils.set_random_seed(index)
    options = {"chains": 1, "batch_size": None, "epochs": 40, "seed": None, "verbose": 1}
    options |= {"validation_data": (X[:7], Y[:7]), "callbacks": [history]}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*there was an error")
        posterior = sample(model, X[:27], Y[:27], **options)
    found = [posterior.predict_draws(X[:3]).tolist(), history.history["val_loss"]]
    np.testing.assert_equal(*replicas.new_team(None).gather(found))


def tensorflow_worker(folder, ports, index):
    with scripts.join_cluster(ports, index).scope():
        np.save(folder / f"{index}.npy", sample_in_step(folder / "run", is_chief=index == 0))


def _check_refusals(folder, index):
    calls = {
        "same call.*`data` differs": {"y": (Y + index) % 3},
        "same call.*epochs=20 became 21": {"epochs": 20 + index},
        "same call.*chains=3 became 4": {"chains": 3 + index},
        "same call.*seed=0 became 1": {"seed": index},
        "same call.*has a directory": {"directory": folder / "mine" if index else None},
        "process 1 does not see": {"directory": folder / f"own-{index}"},
        "`epochs` must be": {"epochs": -1 if index else 20},
    }
    for message, options in calls.items():
        with _counting_steps() as steps, pytest.raises(ValueError, match=message):
            sample(**options)
        assert not steps


def _check_stopping(folder, index):
    """The chief dawdles near its chain's end, while process 1 gets Ctrl-C, or an error."""

    def dawdle(batch, logs=None):
        if next(steps) > STEPS - 8:
            while not flag.exists():
                time.sleep(0.05)
            time.sleep(1.2)

    def interrupt():
        flag.touch()
        os.kill(os.getpid(), signal.SIGINT)

    def fail(logs=None):
        flag.touch()
        raise FileNotFoundError("A file has gone.")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    stopped = pytest.warns(bdl.BayesWarning, match="Chain 0 was stopped at step 5. of 60. Ctrl-C")
    failed = pytest.raises(FileNotFoundError, match="^A file" if index else "On process 1: A file")
    cases = [
        (stopped, {"on_train_end": lambda _: threading.Timer(0.5, interrupt).start()}),
        (failed, {"on_train_begin": fail}),
    ]
    for number, (expectation, hooks) in enumerate(cases):
        flag, steps = folder / f"flag-{number}", itertools.count()
        hooks = hooks if index else {"on_train_batch_end": dawdle}
        with expectation:
            posterior = sample(chains=2, callbacks=[keras.callbacks.LambdaCallback(**hooks)])
    assert posterior.steps.count(STEPS) == 1


def _check_what_the_chief_decides(address, index):
    """The processes differ in speed, and in which rows of a dataset they see first."""
    data = bdl.batches(1000 * X + 50, Y, batch_size=16, drop_remainder=True, seed=index)
    options = {"chains": 2, "epochs": None, "max_seconds": 600, "directory": address}
    with (
        mock.patch("tfp_bdl._inference.budget.Budget.most_epochs", lambda *_: 30 + index),
        mock.patch("tfp_bdl._inference.data.Stream.excerpt", lambda stream, _: [stream.some]),
    ):
        posterior = sample(x=data, y=None, **options)
    assert posterior.steps.count(90) == 2
    outputs = posterior.predict_draws(1000 * X[:2])
    np.testing.assert_array_equal(*replicas.new_team(None).gather(outputs.tolist()))
    assert bdl.Posterior.load(address).steps == posterior.steps


def _sample_until_killed(directory, *, is_victim):
    def write_and_die(checkpoint, header, values):
        write(checkpoint, header, values)
        if is_victim and header["losses"]:
            time.sleep(1)  # For an upload.
            processes.die()

    write = Checkpoint.write
    with checkpointing_always(), mock.patch.object(Checkpoint, "write", write_and_die):
        sample(directory=directory)


@contextlib.contextmanager
def _counting_steps():
    def count(chain, number, *arguments):
        steps[chain] += number
        note(chain, number, *arguments)

    steps, note = collections.Counter(), RunningChain.note
    with mock.patch.object(RunningChain, "note", count):
        yield steps
