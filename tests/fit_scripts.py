"""Users' scripts that call `fit` on several JAX processes, to be run by `processes.run_on_jax`.

The processes have one seed, as after `keras.distribution.initialize`, but for the order of their
batches and some initial weights. In a process alone, a function here gives one device's result.
"""

import random
import sys

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems, processes
from tests.methods import SIZE, X, Y
from tfp_bdl._keras import fitting


def process_index():
    import jax

    return jax.process_index()


def join(seed=0):
    import jax

    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of the time.
    keras.utils.set_random_seed(seed)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return process_index()


def batches(size=SIZE):
    seed = random.randrange(2**31) + process_index()
    return bdl.batches(X[:size], Y[:size], batch_size=8, seed=seed)


def with_own_start(model):
    """As a large model of an unseeded script is, whose initial values JAX does not compare."""
    with fitting.assigning_alone(model.weights):
        model.weights[-1].assign(model.weights[-1] * (1 + process_index()))
    return model


def sample(folder, callbacks=()):
    """Three batches an epoch, of which the last is short."""
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = bdl.distribute.prepare(methods.compiled(methods.OPTIMIZERS["SGHMC"](20), layers))
    collector = bdl.callbacks.SampleCollector(every=1, directory=folder / "samples")
    backup = bdl.callbacks.BackupAndRestore(folder / "backup")
    options = {"epochs": 5, "callbacks": [collector, backup, *callbacks]}
    history = problems.fit(with_own_start(model), batches(20), validation_data=batches(), **options)
    return model, collector, history.history


def sample_until_killed(folder, seed, victim=None, fatal_step=None):
    index, written = join(seed), []
    sys.addaudithook(lambda event, paths: event == "os.rename" and written.append(str(paths[1])))

    class Killer(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if index == victim and self.model.optimizer.iterations.numpy() == fatal_step:
                processes.die()

    model, collector, history = sample(folder, [Killer()])
    found = {"outputs": collector.posterior.predict_draws(X), "val_loss": history["val_loss"]}
    if is_chief := bdl.distribute.is_chief(model):  # Nothing here may wait for the other.
        found["loaded"] = bdl.Posterior.load(folder / "samples").predict_draws(X)
        collector.posterior.evaluate(X[:7], Y[:7])
    problems.dense()  # JAX refuses it if loading has moved the chief's seeds.
    files = sum(path.startswith(str(folder)) for path in written)
    np.savez(folder / f"process-{index}.npz", is_chief=is_chief, files_written=files, **found)


def train_other_methods():
    """What each of the other kinds of method ends with."""
    hidden = keras.layers.Dense(5, "tanh")
    automatic = methods.compiled(bdl.optimizers.AutoSGHMC(num_data=SIZE), [hidden])
    vsgd = methods.compiled(methods.OPTIMIZERS["VSGD"](), steps_per_execution=3)
    stock, mean_field = methods.compiled("sgd"), methods.compiled("sgd", methods.mean_field())
    collector, swag = bdl.callbacks.SampleCollector(), bdl.callbacks.SWAG(every=1)
    runs = {automatic: [collector], vsgd: [], stock: [swag], mean_field: [bdl.callbacks.IBLM(X, Y)]}
    runs[fisher := methods.compiled(methods.OPTIMIZERS["SGFS-full"]())] = []
    for model, callbacks in runs.items():
        problems.fit(with_own_start(model), batches(), epochs=7, callbacks=callbacks)
    return {
        "AutoSGHMC": methods.all_weights(collector.posterior),
        "SWAG": methods.all_weights(swag.posterior(2, seed=0)),
        "SGFS": fisher.get_weights()[0],
        "VSGD": vsgd.get_weights()[0],
        "mean field": np.concatenate([np.ravel(v) for v in mean_field.trainable_weights]),
    }


def sgld_draws(x, y=None, *, num_data=SIZE, layers=(), **options):
    keras.utils.set_random_seed(0)
    model = methods.compiled(bdl.optimizers.SGLD(0.01, num_data=num_data), layers)
    collector = bdl.callbacks.SampleCollector()
    options |= {"epochs": 3, "shuffle": y is not None, "callbacks": [collector]}
    model.fit(x, y, verbose=0, **options)
    return methods.all_weights(collector.posterior)


class Slices(keras.utils.PyDataset):
    def __init__(self, size):
        super().__init__()
        self._size = size

    def __len__(self):
        return -(-SIZE // self._size)

    def __getitem__(self, index):
        return tuple(each[index * self._size :][: self._size] for each in (X, Y))


def train_in_other_ways(folder):
    index = join()
    found, distribution = train_other_methods(), keras.distribution.distribution()
    part = X[index::2], Y[index::2]

    found["dealt out"] = sgld_draws(Slices(SIZE // 2))
    for data, num_data, message in [
        (bdl.batches(X, Y, batch_size=8), 2 * SIZE, "which is 24"),
        (bdl.batches(*part, batch_size=4), SIZE // 2, "the same examples"),
        (bdl.batches(X, Y, batch_size=3), SIZE, "evenly over the 2 devices"),
        (Slices(8), SIZE, "multiple of the 2 processes"),
        (Slices(14), SIZE, "none may be short"),
    ]:
        with pytest.raises(ValueError, match=message):
            sgld_draws(data, num_data=num_data)

    diverging = methods.compiled(bdl.optimizers.SGLD(1e6, num_data=SIZE))
    options = {"steps_per_epoch": 99, "callbacks": [bdl.callbacks.SampleCollector(every=90)]}
    with pytest.raises(FloatingPointError, match="at step 90"):  # Or the two could part ways.
        problems.fit(diverging, batches().repeat(), **options)

    distribution.auto_shard_dataset = False
    found["parts of arrays"] = sgld_draws(*part, batch_size=SIZE // 2)
    found["parts in batches"] = sgld_draws(bdl.batches(*part, batch_size=SIZE // 2))
    found["whole in batches"] = sgld_draws(bdl.batches(X, Y, batch_size=SIZE))
    for data, options, message in [
        (part, {"num_data": SIZE // 2}, "which is 24.*its own part"),
        ((X, Y), {"num_data": 2 * SIZE}, "would count twice"),
        ((X[index * 8 :], Y[index * 8 :]), {}, "as many examples"),
        (part, {"layers": [keras.layers.BatchNormalization()]}, "other processes' parts"),
    ]:
        with pytest.raises(ValueError, match=message):
            sgld_draws(*data, **options)

    made_in_scope = methods.compiled(methods.OPTIMIZERS["SGLD"]())
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*kernel"] = ("model", None)
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    with pytest.raises(NotImplementedError, match="is split among processes"):
        sgld_draws(bdl.batches(X, Y, batch_size=8))

    keras.distribution.set_distribution(None)
    with pytest.raises(ValueError, match="must be trained under that too"):
        problems.fit(made_in_scope, bdl.batches(X, Y, batch_size=8))
    if index == 1:
        found["independent"] = sgld_draws(bdl.batches(X, Y, batch_size=SIZE))
    np.savez(folder / f"process-{index}.npz", **found)
