"""Users' scripts, to be run in `processes`."""

import itertools
import json
import os
import stat
import sys

import keras
import numpy as np

import tfp_bdl as bdl
from tests import methods, problems, processes
from tests.backends import tf
from tests.methods import SIZE, X, Y


def sample_until_killed(folder, moment=None):
    """Nine cycles of an SGHMC chain with Dropout and BatchNorm. Only the first start is seeded."""
    keras.utils.set_random_seed(int((folder / "backup" / "backup.npz").exists()))
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = methods.compiled(methods.OPTIMIZERS["SGHMC"](), layers)
    callbacks = [
        bdl.callbacks.BackupAndRestore(folder / "backup"),
        bdl.callbacks.SampleCollector(every=1, max_samples=11, directory=folder / "samples"),
        _Killer(folder, moment),
    ]
    problems.fit(model, bdl.batches(X, Y, batch_size=8), epochs=12, callbacks=callbacks)
    np.savez(folder / "end.npz", *model.get_weights())


class _Killer(keras.callbacks.Callback):
    """Kills the process at the given event: a step, or an operation on a file of `folder`."""

    def __init__(self, folder, moment):
        super().__init__()
        self._events, self._moment, self._folder = itertools.count(), moment, folder
        sys.addaudithook(self._on_audit)
        os.fsync = self._on_flush

    def on_train_batch_end(self, batch, logs=None):
        self._count("step")

    def _on_audit(self, event, arguments):
        is_change = event in ("os.rename", "os.remove", "os.mkdir")
        if is_change and str(arguments[0]).startswith(str(self._folder)):
            self._count(event)

    def _on_flush(self, descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            self._count("mid-write", lambda: os.ftruncate(descriptor, 20))

    def _count(self, event, damage=lambda: None):
        if next(self._events) == self._moment:
            damage()
            with (self._folder / "kills.txt").open("a") as log:
                print(event, file=log)
            processes.die()


def collect_into(directory):
    problems.collect(problems.dense(), X, Y, bdl.likelihoods.Categorical(), directory=directory)


def join_cluster(ports, index):
    processes.forget_proxies()
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def sample(strategy, folder, callbacks=()):
    """Its last batch splits unevenly."""
    with strategy.scope():
        model = bdl.distribute.prepare(methods.compiled(methods.OPTIMIZERS["SGHMC"](21)))
    collector = bdl.callbacks.SampleCollector(every=1, directory=folder / "samples")
    backup = bdl.callbacks.BackupAndRestore(folder / "backup")
    data = bdl.batches(X[:21], Y[:21], batch_size=8)
    options = {"epochs": 5, "validation_data": (X, Y), "callbacks": [collector, backup, *callbacks]}
    return model, collector, problems.fit(model, data, **options).history


def sampling_worker(folder, ports, index, seed, fatal_step):
    strategy = join_cluster(ports, index)
    keras.utils.set_random_seed(seed)
    written = []
    sys.addaudithook(lambda event, paths: event == "os.rename" and written.append(str(paths[1])))
    killer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: (
            killer.model.optimizer.iterations.numpy() == fatal_step and processes.die()
        )
    )
    model, collector, history = sample(strategy, folder, [killer])
    outputs = collector.posterior.predict_draws(X)
    try:
        problems.fit(
            bdl.distribute.prepare(_another_run(strategy)),
            bdl.batches(X, Y, batch_size=8),
            callbacks=[bdl.callbacks.SampleCollector(every=1, directory=folder / "samples")],
        )
    except FileExistsError as error:
        refusal = str(error)
    np.savez(
        folder / f"worker-{index}.npz",
        kernel=model.get_weights()[0],
        outputs=outputs,
        val_loss=history["val_loss"],
        files_written=sum(path.startswith(str(folder)) for path in written),
        is_chief=bdl.distribute.is_chief(model),
        refusal=refusal,
    )


def _another_run(strategy):
    with strategy.scope():
        return methods.compiled(bdl.optimizers.SGLD(0.01, num_data=SIZE))


def train_other_methods(strategy):
    """The weights that each of the other kinds of method ends with."""
    with strategy.scope():
        models = {
            "VSGD": methods.compiled(methods.OPTIMIZERS["VSGD"](), steps_per_execution=3),
            "SGFS": methods.compiled(methods.OPTIMIZERS["SGFS"]()),
            "AutoSGHMC": methods.compiled(bdl.optimizers.AutoSGHMC(num_data=len(X))),
        }
        models["random"] = methods.compiled("adam", [*methods.sde(), *methods.mean_field()])
    extras = {
        "AutoSGHMC": {"epochs": 5, "callbacks": [bdl.callbacks.SampleCollector()]},
        "random": {"callbacks": [bdl.callbacks.IBLM(X, Y)]},
    }
    for name, model in models.items():
        data = bdl.batches(X, Y, batch_size=6)
        problems.fit(bdl.distribute.prepare(model), data, **{"epochs": 2} | extras.get(name, {}))
    return {
        name: np.concatenate([np.ravel(value) for value in model.get_weights()])
        for name, model in models.items()
    }


def training_worker(folder, ports, index):
    strategy = join_cluster(ports, index)
    keras.utils.set_random_seed(index)
    np.savez(folder / f"worker-{index}.npz", **train_other_methods(strategy))
