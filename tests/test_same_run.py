"""Resuming, backups and `load(model=)` tell another model or other data, and say what differs."""

import json
import zlib

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import tfp_bdl as bdl
from tests import backends, methods, problems
from tests.backends import tf
from tfp_bdl._data import fingerprint
from tfp_bdl._data.streams import Rows
from tfp_bdl.callbacks import BackupAndRestore, SampleCollector

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores", "ignore:The weights are")

X, Y = problems.classification(96)
CATEGORICAL = bdl.likelihoods.Categorical()


class Shift(keras.Layer):
    def call(self, x):
        return x + 1


FirstShift = Shift


class Shift(keras.Layer):  # The same class after an edit.
    def call(self, x):
        return x - 1


def network(scale=1.0, activation="tanh", rate=0.1, shift=FirstShift):
    hidden = layers.Rescaling(scale), shift(), layers.Dense(2, activation), layers.Dropout(rate)
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


def sample(folder, model=network, y=Y):
    options = {"chains": 1, "epochs": 14, "seed": 0, "verbose": 0}
    data = bdl.batches(X, y, batch_size=32)
    return bdl.sample(model, data, likelihood=CATEGORICAL, directory=folder, **options)


def fit(folder, model=network, y=Y):
    model = model()
    model.compile("sgd", CATEGORICAL)
    model.fit(X, y, epochs=2, callbacks=[BackupAndRestore(folder)], verbose=0)
    return model


CHANGES = [
    ({"model": lambda: network(scale=4.0)}, "Rescaling's scale=1.0 became 4.0"),
    ({"model": lambda: network(activation="relu")}, "activation='tanh' became 'relu'"),
    ({"model": lambda: network(rate=0.5)}, "Dropout's rate=0.1 became 0.5"),
    ({"model": lambda: network(shift=Shift)}, "in `code`, Shift.call"),
    ({"y": (Y + 1) % 3}, "`data` differs in the targets"),
]


@pytest.mark.parametrize(
    ("run", "read"), [(sample, methods.all_weights), (fit, keras.Model.get_weights)]
)
def test_a_used_directory_refuses_another_run_and_keeps_its_own(run, read, tmp_path):
    first = read(run(tmp_path))
    for change, message in CHANGES:
        with pytest.raises(FileExistsError, match=message):
            run(tmp_path, **change)
    np.testing.assert_equal(read(run(tmp_path)), first)


def test_a_sampler_does_not_add_the_samples_of_other_data_to_a_collector():
    model, collector = problems.dense(), SampleCollector()
    model.compile(bdl.optimizers.SGLD(0.01, num_data=len(X)), CATEGORICAL)
    problems.fit(model, bdl.batches(X, Y, batch_size=32), callbacks=[collector])
    with pytest.raises(ValueError, match="`data` differs in the inputs"):
        problems.fit(model, bdl.batches(-X, Y, batch_size=32), callbacks=[collector])


def test_load_refuses_a_model_that_computes_something_else(tmp_path):
    saved = problems.collect(network(), X, Y, CATEGORICAL).posterior
    saved.save(tmp_path)
    for change, message in CHANGES[:2]:
        with pytest.raises(ValueError, match=message):
            bdl.Posterior.load(tmp_path, model=change["model"]())
    loaded = bdl.Posterior.load(tmp_path, model=network(rate=0.5))  # Dropout acts only in training.
    np.testing.assert_array_equal(*(each.predict_draws(X, verbose=0) for each in (loaded, saved)))


@pytest.mark.parametrize("holder", [layers.Lambda, layers.Activation])
def test_load_compares_the_code_of_a_lambda(holder, tmp_path):
    def model(function):
        return keras.Sequential([problems.dense(), holder(function)])

    bdl.Posterior.from_model(model(lambda x: x + 1), num_draws=1).save(tmp_path)
    assert len(bdl.Posterior.load(tmp_path, model=model(lambda y: y + 1))) == 1
    with pytest.raises(ValueError, match="lambda's code"):
        bdl.Posterior.load(tmp_path, model=model(lambda x: x + 2))


def test_load_refuses_the_same_layers_wired_otherwise(tmp_path):
    def wired(order):
        x = keras.Input((4,))
        return keras.Model(x, layers.Subtract()([x, layers.Dense(4)(x)][::order]))

    bdl.Posterior.from_model(wired(1), num_draws=1).save(tmp_path)
    assert len(bdl.Posterior.load(tmp_path, model=wired(1))) == 1
    with pytest.raises(ValueError, match="must be the one that the stored weights were fitted in"):
        bdl.Posterior.load(tmp_path, model=wired(-1))


@backends.only_tensorflow
def test_a_stored_vocabulary_is_compared_and_is_never_a_path(tmp_path):
    def lookup(tokens):
        one_hot = layers.StringLookup(vocabulary=list(tokens), output_mode="one_hot")
        return keras.Sequential([keras.Input((1,), dtype="string"), one_hot, layers.Dense(1)])

    store = tmp_path / "store"
    bdl.Posterior.from_model(lookup("ab"), num_draws=1).save(store)
    with pytest.raises(ValueError, match="vocabulary"):
        bdl.Posterior.load(store, model=lookup("ba"))

    (tmp_path / "tokens.txt").write_text("a\nb\n")
    [path] = store.glob("chain-*/chain.json")
    content = json.loads(path.read_text())
    del content["crc32"]
    content["state"][0]["vocabulary"] = str(tmp_path / "tokens.txt")
    path.write_text(json.dumps(content | {"crc32": zlib.crc32(json.dumps(content).encode())}))
    with pytest.raises(ValueError, match="must be a list of tokens"):
        bdl.Posterior.load(store)


def differences(old, new):
    return fingerprint.fingerprint_differences(
        *(fingerprint.fingerprint_arrays(Rows(*each)) for each in (old, new))
    )


@given(st.permutations(range(len(X))), st.integers(0, len(X) - 1))
def test_arrays_are_the_same_in_any_order_and_differ_in_any_number(order, row):
    assert not differences((X, Y), (X[order].astype(float), Y[order, np.newaxis]))
    changed = X.copy()
    changed[row, row % 4] += 1e-3
    assert differences((X, Y), (changed, Y)) == ["inputs"]


def test_the_pairing_and_the_weights_are_part_of_the_data():
    assert differences((X, Y), (X[::-1], Y)) == ["pairing of inputs and targets"]
    assert differences((X, Y), (X, Y, np.arange(len(X)))) == ["sample weights"]


@backends.only_tensorflow
@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("noise", [0.0, 0.1], ids=["plain", "augmented"])
def test_a_shuffled_dataset_is_known_again(drop_remainder, noise):
    def of(y, x=X):
        data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).batch(10, drop_remainder)
        data = data.map(lambda x, y: (x + noise * tf.random.normal(tf.shape(x)), y))
        return fingerprint.fingerprint_dataset(data, examples=None, is_finite=True)

    targets = np.arange(len(X))
    assert fingerprint.are_comparable(of(targets), of(targets))
    assert not fingerprint.fingerprint_differences(of(targets), of(targets))
    assert fingerprint.fingerprint_differences(of(targets), of(-targets)) == ["targets"]
    assert fingerprint.fingerprint_differences(of(targets), of(targets, X + 2))


@backends.only_tensorflow
def test_a_large_dataset_is_read_only_for_a_long_run(monkeypatch):
    monkeypatch.setattr(fingerprint, "_MOST_BYTES", 100)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    found = [
        fingerprint.fingerprint_dataset(data, examples=None, is_finite=True, epochs=n)
        for n in (2, 20)
    ]
    assert [fingerprint.are_comparable(each, each) for each in found] == [False, True]
