"""What a release is frozen with, through the public API alone.

`python -m tests.releases.cases NAME` writes the folder `NAME` beside this file. Run it once, at the
released commit. A folder is never made again, and a case is never changed: add a new one.
"""

import contextlib
import pickle
import shutil
import sys
import time
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl
from tfp_bdl import layers, likelihoods, optimizers, priors
from tfp_bdl.likelihoods import Categorical

HERE = Path(__file__).parent
SIZE = 24
X = np.sin(np.arange(SIZE * 4.0) ** 2).reshape(SIZE, 4).astype("float32")
Y = X.argmax(axis=1)


def cycles():
    return bdl.schedules.Cyclical(0.05, steps_per_cycle=4, exploration=0.5)


def compiled(optimizer, hidden=None, loss=None):
    """Two kernels of one shape, by default: only their values can show a change of order."""
    hidden = [keras.layers.Dense(4, "tanh", use_bias=False, name="a")] if hidden is None else hidden
    last = keras.layers.Dense(4, use_bias=False, name="b")
    model, loss = keras.Sequential([keras.Input((4,)), *hidden, last]), loss or Categorical()
    model.compile(optimizer, loss, metrics=loss.metrics())
    return model


def convolution(kind, rank):
    grid = (4, *[1] * (rank - 1), 1)
    layer = kind(2, (2, *[1] * (rank - 1)), num_data=SIZE, activation="tanh")
    return [keras.layers.Reshape(grid), layer, keras.layers.Flatten()]


def mean_field(**options):
    return [layers.MeanFieldDense(3, num_data=SIZE, activation="tanh", **options)]


def sde():
    dynamics = layers.dense_dynamics(4, units=())
    return [layers.SDEBNN(dynamics, num_data=SIZE, num_steps=2, drift=(2,), sigma=0.3)]


def dropout():
    return [keras.layers.Dropout(0.3), keras.layers.Dense(4), keras.layers.GaussianDropout(0.2)]


def recurrent(**options):
    return [keras.layers.Reshape((2, 2)), keras.layers.SimpleRNN(3, **options)]


def wrapped():
    steps, layer = recurrent()
    return [steps, layers.MeanField(layer, num_data=SIZE)]


def learned_scale():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), layers.LearnedScale(0.5)])
    loss = likelihoods.StudentT(df=5)
    model.compile("adam", loss, metrics=loss.metrics())
    return model


def automatic():
    """Its second cycle, with the restart, falls in the steps after the file is saved."""
    prior = {"a/": priors.Hierarchical(), ".*": priors.Normal(2.0)}
    return optimizers.AutoSGHMC(num_data=SIZE, steps=41, cycles=2, exploration=0.5, prior=prior)


def fisher_scoring(**options):
    return optimizers.SGFS(num_data=SIZE, alpha=3.0, adaptation_steps=2, **options)


SAVED_MODELS = {
    "SGLD": lambda: compiled(
        optimizers.SGLD(bdl.schedules.Polynomial(0.05), num_data=SIZE, prior=priors.Laplace(2.0))
    ),
    "SGHMC": lambda: compiled(optimizers.SGHMC(cycles(), num_data=SIZE, temperature=0.5)),
    "PSGLD": lambda: compiled(
        optimizers.PSGLD(0.01, num_data=SIZE, adaptation_steps=15, prior=priors.StudentT(df=4))
    ),
    "AutoSGHMC": lambda: compiled(automatic()),
    "SGFS": lambda: compiled(fisher_scoring()),
    "SGFS-full": lambda: compiled(fisher_scoring(diagonal=False)),
    "VSGD": lambda: compiled(optimizers.VSGD(weight_decay=0.1, max_variance_ratio=50)),
    "ConstantVSGD": lambda: compiled(optimizers.ConstantVSGD()),
    "MeanFieldDense": lambda: compiled("adam", mean_field(kl_weight=0.5)),
    "MeanFieldDense-flipout": lambda: compiled(
        "adam",
        mean_field(estimator="flipout", prior={"bias": priors.Laplace(), "": priors.Normal()}),
    ),
    "MeanFieldConv1D": lambda: compiled("adam", convolution(layers.MeanFieldConv1D, 1)),
    "MeanFieldConv2D": lambda: compiled("adam", convolution(layers.MeanFieldConv2D, 2)),
    "MeanFieldConv3D": lambda: compiled("adam", convolution(layers.MeanFieldConv3D, 3)),
    "SDEBNN": lambda: compiled("adam", sde()),
    "LearnedScale": learned_scale,
    "LearnedOutputs": lambda: compiled("adam", [layers.LearnedOutputs(2)], likelihoods.Ordinal()),
    "MeanField": lambda: compiled("adam", wrapped()),
}

KEYED_DRAWS = {
    "mean-field": lambda: [*mean_field(), *mean_field(use_bias=False)],
    "sde": sde,
    "dropout": dropout,
    "wrapped": wrapped,
    "inner-dropout": lambda: recurrent(dropout=0.3, recurrent_dropout=0.2),
}


def with_state():
    """Frozen weights, weights that change without being trained, and a stock layer's seed."""
    frozen = keras.layers.Dense(4, trainable=False)
    return [frozen, keras.layers.BatchNormalization(scale=False), keras.layers.Dropout(0.2)]


BACKED_UP_RUNS = {
    "SGHMC": lambda: compiled(optimizers.SGHMC(cycles(), num_data=SIZE), with_state()),
    "AutoSGHMC": lambda: compiled(automatic()),
    "snapshots": lambda: compiled(keras.optimizers.SGD(cycles(), momentum=0.9), mean_field()),
}


class Killed(BaseException):
    pass


def train(model, first_epoch):
    """Twelve steps."""
    data = bdl.batches(X, Y, batch_size=12, seed=1, initial_epoch=first_epoch).repeat(6)
    if type(model.optimizer).__name__ == "SGFS":
        optimizers.SGFS.prepare(model)
    model.fit(data, shuffle=False, verbose=0)


def run_script(name, folder, *, seed, fatal_step=None):
    """A user's script: ten epochs of four steps, with a backup and a store."""

    def die(*_, **__):
        if callbacks[-1].model.optimizer.iterations.numpy() == fatal_step:
            raise Killed

    keras.utils.set_random_seed(seed)
    model = BACKED_UP_RUNS[name]()
    collector = bdl.callbacks.SampleCollector(samples_per_cycle=2, directory=folder / "samples")
    callbacks = [bdl.callbacks.BackupAndRestore(folder / "backup"), collector]
    callbacks += [keras.callbacks.LambdaCallback(on_train_batch_end=die)]
    data = bdl.batches(X, Y, batch_size=6)
    model.fit(data, epochs=10, callbacks=callbacks, shuffle=False, verbose=0)
    return collector.posterior


def swag_script(folder, *, seed, fatal_step=None):
    """As `run_script`, with SWAG in the collector's place."""

    def die(*_, **__):
        if callbacks[-1].model.optimizer.iterations.numpy() == fatal_step:
            raise Killed

    keras.utils.set_random_seed(seed)
    model, swag = compiled(keras.optimizers.SGD(0.2)), bdl.callbacks.SWAG(burn_in=4, rank=3)
    callbacks = [bdl.callbacks.BackupAndRestore(folder / "backup"), swag]
    callbacks += [keras.callbacks.LambdaCallback(on_train_batch_end=die)]
    data = bdl.batches(X, Y, batch_size=6)
    model.fit(data, epochs=10, callbacks=callbacks, shuffle=False, verbose=0)
    return swag.posterior(3, seed=7)


def network(outputs, hidden=list):
    def make():
        first = keras.layers.Dense(3, "tanh")
        return keras.Sequential([keras.Input((4,)), first, *hidden(), keras.layers.Dense(outputs)])

    return make


# Each gives a call's arguments. The classifiers leave their temperature to `sample`.
SAMPLE_CALLS = {
    "raw-units": lambda: (network(2), 50 * X, 20 + X[:, 0], likelihoods.Normal()),
    "dataset": lambda: (network(4), bdl.batches(X, Y, batch_size=12), None, Categorical()),
    "with-state": lambda: (network(4, with_state), X, Y, Categorical()),
}


def sample_script(name, directory, *, seed, callback=None):
    """Two chains of 60 steps. All go through `fit`, since XLA gives Dropout other masks."""
    callbacks = [callback or keras.callbacks.Callback()]
    model, x, y, likelihood = SAMPLE_CALLS[name]()
    options = {"chains": 2, "epochs": 30, "batch_size": 12, "seed": seed, "verbose": 0}
    return bdl.sample(
        model, x, y, likelihood=likelihood, directory=directory, callbacks=callbacks, **options
    )


class KillAfterABackup(keras.callbacks.Callback):
    """Among the second chain's draws, it waits until a backup is due, and kills the run later."""

    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == 110:
            time.sleep(10.5)
        if self.steps == 115:
            raise Killed


SERVED = {
    "sampled": lambda: sample_script("raw-units", None, seed=0)[::4],
    "mean-field": lambda: bdl.Posterior.from_model(compiled("adam", mean_field()), num_draws=3),
    "dropout": lambda: bdl.Posterior.from_model(compiled("adam", dropout()), num_draws=3),
    "laplace": lambda: bdl.laplace(compiled("adam"), X, Y, layers="all", num_draws=3),
}


def serve(model):
    return {name: np.asarray(value) for name, value in model(X[:4]).items()}


GROUPS = np.arange(SIZE) % 2
CALIBRATED = {
    "Conformal": lambda posterior: bdl.conformalize(posterior, X, X[:, 0], groups=GROUPS).update(
        X, 2 * X[:, 0], groups=GROUPS
    ),
    "Abstention": lambda posterior: bdl.calibrate_abstention(posterior, X, X[:, 0], tolerance=2),
}


def decide(calibrated):
    if isinstance(calibrated, bdl.Conformal):
        return {"ends": np.array(calibrated.interval(X, 0.8, groups=GROUPS))}
    return {"decisions": flat(calibrated.decide(X, 0.5)), "doubt": calibrated.threshold(0.5).doubt}


TABLE = np.c_[100 + 30 * X[:, :2], X[:, 2] > 0.5]
ESTIMATORS = {
    "BayesianRegressor": 1000 + 50 * X[:, 0],
    "BayesianClassifier": np.array([*"abcd"])[Y],
}


def estimate(estimator):
    if hasattr(estimator, "predict_proba"):
        return {"probabilities": estimator.predict_proba(TABLE)}
    mean, stddev = estimator.predict(TABLE, return_std=True)
    return {"mean": mean, "stddev": stddev, "interval": estimator.predict_interval(TABLE)}


def estimators_with_settings():
    """Unfitted estimators that hold every kind of likelihood and prior between them."""
    plain = "Bernoulli Categorical Laplace LogNormal NegativeBinomial Normal Ordinal Poisson"
    losses = [getattr(likelihoods, name)() for name in plain.split()]
    losses += [likelihoods.StudentT(df=5), likelihoods.MultivariateNormal()]
    losses += [likelihoods.Censored(likelihoods.Normal(0.5))]
    losses += [likelihoods.ZeroInflated(likelihoods.Poisson())]
    losses += [likelihoods.Tempered(Categorical(), 2.0)]
    specs = [priors.Normal(2.0), priors.Laplace(0.5), priors.StudentT(df=4), priors.Hierarchical()]
    specs = [{"kernel": prior} for prior in specs] + [priors.around(one_kernel(), 0.3)]
    regressor = bdl.sklearn.BayesianRegressor
    return [regressor(likelihood=loss) for loss in losses] + [regressor(prior=p) for p in specs]


def one_kernel():
    layer = keras.layers.Dense(2, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((2,)), layer])


def settings_of(estimators):
    """Each likelihood's class, and each prior's density."""
    losses = [each.likelihood for each in estimators if each.likelihood is not None]
    specs = [each.prior for each in estimators if each.likelihood is None]
    return {
        "likelihoods": np.array([type(loss).__name__ for loss in losses]),
        "densities": flat(p.log_prob(X[:2, :2]) for spec in specs for p in spec.values()),
    }


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def describe(posterior):
    """All the numbers that a posterior stands for."""
    weights = [flat(posterior.get_weights(index)) for index in range(len(posterior))]
    records = [posterior.steps, posterior.cycles, posterior.step_sizes, posterior.weights]
    return {
        "draws": posterior.predict_draws(X[:4]),
        "mean": posterior.predict(X[:4]).mean(),
        "weights": flat(weights),
        "records": np.array(records, float),
    }


def carry_on(model):
    """What a model that has just been saved or loaded predicts, and where it trains to."""
    predictions = np.asarray(model(X[:4]))
    train(model, first_epoch=6)
    state = flat(variable.numpy() for variable in model.optimizer.variables)
    return {"predictions": predictions, "weights": flat(model.get_weights()), "optimizer": state}


def freeze(folder):
    for kind in ("models", "draws", "runs"):
        (folder / kind).mkdir(parents=True)
    for name, make in SAVED_MODELS.items():
        keras.utils.set_random_seed(0)
        train(model := make(), first_epoch=0)
        model.save(folder / "models" / f"{name}.keras")
        np.savez_compressed(folder / "models" / f"{name}.npz", **carry_on(model))
    members = []
    for name, make in KEYED_DRAWS.items():
        keras.utils.set_random_seed(0)
        train(model := compiled("adam", make()), first_epoch=0)
        members.append(bdl.Posterior.from_model(model, num_draws=3, seed=7))
        members[-1].save(folder / "draws" / name)
        np.savez_compressed(folder / "draws" / f"{name}.npz", **describe(members[-1]))
    merged = bdl.Posterior.merge([members[0][:1], members[2][1:]]).reweight([1, 2, 3])
    merged = merged.with_likelihood(likelihoods.Tempered(Categorical(), 2.0))
    merged.save(folder / "draws" / "merged")
    np.savez_compressed(folder / "draws" / "merged.npz", **describe(merged))
    linearized = bdl.laplace(compiled("adam"), X, Y, layers="all", num_draws=3, seed=7)
    linearized.save(folder / "draws" / "laplace")
    np.savez_compressed(folder / "draws" / "laplace.npz", **describe(linearized))
    for name in BACKED_UP_RUNS:
        run, alone = folder / "runs" / name, folder / "runs" / "left-alone"
        with contextlib.suppress(Killed):
            run_script(name, run, seed=0, fatal_step=23 if name == "AutoSGHMC" else 12)
        np.savez_compressed(run / "killed.npz", **describe(bdl.Posterior.load(run / "samples")))
        np.savez_compressed(run / "ended.npz", **describe(run_script(name, alone, seed=0)))
        shutil.rmtree(alone)
    freeze_swag(folder / "swag" / "SGD")
    for name in SAMPLE_CALLS:
        freeze_sample(name, folder / "sample" / name)
    freeze_served(folder / "served")
    freeze_calibrated(folder / "calibrated")
    freeze_estimators(folder / "estimators")
    freeze_settings(folder / "settings")


def freeze_swag(run):
    with contextlib.suppress(Killed):
        swag_script(run, seed=0, fatal_step=26)
    np.savez_compressed(run / "ended.npz", **describe(swag_script(run / "left-alone", seed=0)))
    shutil.rmtree(run / "left-alone")


def freeze_sample(name, run):
    with contextlib.suppress(Killed):
        sample_script(name, run / "samples", seed=0, callback=KillAfterABackup())
    np.savez_compressed(run / "killed.npz", **describe(bdl.Posterior.load(run / "samples")))
    np.savez_compressed(run / "ended.npz", **describe(sample_script(name, None, seed=0)))


def freeze_served(folder):
    folder.mkdir()
    for name, make in SERVED.items():
        keras.utils.set_random_seed(0)
        model = make().as_model()
        np.savez_compressed(folder / f"{name}.npz", **serve(model))
        model.save(folder / f"{name}.keras")


def freeze_calibrated(folder):
    folder.mkdir()
    for name, make in CALIBRATED.items():
        keras.utils.set_random_seed(0)
        calibrated = make(bdl.Posterior.from_model(learned_scale(), num_draws=1))
        np.savez_compressed(folder / f"{name}.npz", **decide(calibrated))
        calibrated.save(folder / name)


def freeze_estimators(folder):
    folder.mkdir()
    for name, y in ESTIMATORS.items():
        estimator = getattr(bdl.sklearn, name)(chains=1, epochs=40, random_state=0).fit(TABLE, y)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(estimator))
        np.savez_compressed(folder / f"{name}.npz", **estimate(estimator))


def freeze_settings(folder):
    folder.mkdir()
    estimators = estimators_with_settings()
    (folder / "estimators.pickle").write_bytes(pickle.dumps(estimators))
    np.savez_compressed(folder / "estimators.npz", **settings_of(estimators))


if __name__ == "__main__":
    freeze(HERE / sys.argv[1])
