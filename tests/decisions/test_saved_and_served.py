"""A calibration gives the same decisions after saving, and as a served model."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest

import tfp_bdl as bdl
from tests import posteriors, runtimes
from tests.backends import ON_JAX, only_tensorflow, tf
from tests.held_out import holds, is_inside, reading
from tfp_bdl import likelihoods

rng = np.random.default_rng(0)
# Each row comes twice, so that every threshold ties with a held-out score.
X = np.tile(rng.normal(size=(150, 4)).astype("float32"), (2, 1))
GROUPS = np.arange(300) % 150 % 2 * 10
Y = {
    "price": np.exp(rng.normal(0, np.where(GROUPS, 3, 0.4))),
    "sales": np.tile(rng.poisson(2, 150), 2),
    "kind": np.tile(rng.integers(3, size=150), 2),
    "is_late": np.tile(rng.integers(2, size=150), 2),
}


@pytest.fixture(scope="module")
def posterior():
    keras.utils.set_random_seed(0)
    heads = {
        "price": (1, likelihoods.LogNormal(0.2)),
        "sales": (1, likelihoods.Poisson()),
        "kind": (3, likelihoods.Categorical()),
        "is_late": (1, likelihoods.Bernoulli()),
    }
    inputs = keras.Input((4,), name="x")
    model = keras.Model(inputs, {k: keras.layers.Dense(v[0])(inputs) for k, v in heads.items()})
    return posteriors.perturbed(model, {k: v[1] for k, v in heads.items()}, 4, scale=0.1)


def answers(calibrated, groups=None):
    """What its served model must give."""
    if isinstance(calibrated, bdl.Abstention):
        decisions = calibrated.decide(X, 0.2).items()
        return {f"{k}_{name}": each for k, own in decisions for name, each in own._asdict().items()}
    ends, sets = calibrated.interval(X, 0.8, groups=groups), calibrated.sets(X, 0.8, groups=groups)
    found = {f"{k}_set": each for k, each in sets.items() if each is not None}
    for name in ("price", "sales"):
        found[f"{name}_low"], found[f"{name}_high"] = ends[name]
    return found


def assert_same(found, expected):
    for name, value in expected.items():
        own = keras.ops.convert_to_numpy(found[name])
        assert own.shape == value.shape
        np.testing.assert_allclose(own, value, rtol=1e-4, err_msg=name)


def abstaining_on_half(posterior):
    """Its targets are right for the surer half of the rows, and wrong for the others."""
    y = {}
    for name, prediction in posterior.predict(X).items():
        mean = prediction.mean()
        if prediction.task == "regression":
            doubt, answer = prediction.stddev()[:, 0], np.ceil(mean[:, 0])
            y[name] = answer + 9 * (doubt > np.median(doubt))
        else:
            mean = np.hstack([1 - mean, mean]) if prediction.task == "binary" else mean
            y[name] = np.where(mean.max(1) > np.median(mean.max(1)), mean.argmax(1), mean.argmin(1))
    abstention = bdl.calibrate_abstention(posterior, X, y, tolerance={"price": 1, "sales": 1.5})
    assert all(0.3 < each.share_answered < 0.7 for each in abstention.threshold(0.2).values())
    return abstention


@pytest.fixture(scope="module")
def cases(posterior):
    """By name: a calibrated posterior, its groups, and the arguments of `as_model`."""
    by_group = bdl.conformalize(posterior, X, Y, by_class=True, groups=GROUPS)
    abstention = abstaining_on_half(posterior)
    later = {name: each[:20] for name, each in Y.items()}
    updated = by_group
    for delay in (0, 1):
        updated = updated.update(X[:20], later, groups=GROUPS[:20], delay=delay)
    return {
        "plain": (bdl.conformalize(posterior, X, Y), None, {"level": 0.8}),
        "by_group": (by_group, GROUPS, {"level": 0.8}),
        "updated": (updated, GROUPS, {"level": 0.8}),
        "abstention": (abstention, None, {"risk": 0.2}),
    }


@pytest.mark.parametrize("name", ["plain", "updated", "abstention"])
def test_it_is_saved_whole(name, cases, tmp_path):
    calibrated, groups, _ = cases[name]
    for path in (tmp_path, f"memory://{tmp_path.name}"):
        calibrated.save(path)
        type(calibrated).load(path).save(path, overwrite=True)
        loaded = type(calibrated).load(path)
        assert_same(answers(loaded, groups), answers(calibrated, groups))
        assert repr(loaded) == repr(calibrated) and len(bdl.Posterior.load(path)) == 4
    assert_same(answers(pickle.loads(pickle.dumps(loaded)), groups), answers(calibrated, groups))
    if name == "plain":
        assert loaded.margin()["price"] == calibrated.margin()["price"]


def test_another_kind_of_store_is_named(cases, posterior, tmp_path):
    cases["abstention"][0].save(tmp_path)
    with pytest.raises(ValueError, match=r"with `Abstention\.load`"):
        bdl.Conformal.load(tmp_path)
    with pytest.raises(FileExistsError):
        cases["plain"][0].save(tmp_path)
    posterior.save(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match=r"with `Posterior\.load`"):
        bdl.Abstention.load(tmp_path)


@pytest.mark.parametrize("name", ["plain", "by_group", "abstention"])
def test_a_keras_file_decides_the_same(name, cases, tmp_path):
    calibrated, groups, options = cases[name]
    calibrated.as_model(**options).save(tmp_path / "served.keras")
    served, inputs = keras.saving.load_model(tmp_path / "served.keras"), X
    inputs = inputs if groups is None else [inputs, groups]
    assert_same(served.predict(inputs, batch_size=300, verbose=0), answers(calibrated, groups))


def test_a_served_label_is_told_apart_where_its_probability_rounds_to_one():
    x = np.linspace(20, 40, 1000)[:, np.newaxis]
    posterior, y = reading(likelihoods.Bernoulli(), [1]), x > 30
    abstention = bdl.calibrate_abstention(posterior, x, y)
    abstain = abstention.decide(x, 0.05).abstain
    sets = (conformal := bdl.conformalize(posterior, x, y, by_class=True)).sets(x)
    assert 0.45 < abstain.mean() < 0.55 and sets[:, 0].mean() == pytest.approx(0.45, abs=0.01)
    assert_same(abstention.as_model(risk=0.05)(x), {"abstain": abstain})
    assert_same(conformal.as_model()(x), {"set": sets})


class AddIfGiven(keras.Layer):
    def call(self, a, b=None):
        return a if b is None else a + b


class Doubling(keras.Model):
    def call(self, x):
        return 2 * x


@pytest.mark.parametrize("kind", ["optional", "subclassed"])
def test_groups_leave_the_models_inputs_as_they_are(kind):
    if kind == "optional":
        a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b", optional=True)
        model, x = keras.Model({"a": a, "b": b}, AddIfGiven()(a, b)), {"a": X, "b": None}
    else:
        (model := Doubling())(x := X)
    posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihoods.Normal(1.0))
    conformal = bdl.conformalize(posterior, x, 3 * X, groups=GROUPS)
    expected = conformal.interval(x, groups=GROUPS)[1]
    np.testing.assert_allclose(conformal.as_model()([x, GROUPS])["high"], expected, atol=1e-4)


def test_a_served_model_never_guesses_a_group(cases):
    served = cases["by_group"][0].as_model(level=0.8)
    with pytest.raises(ValueError, match="Received: '3'"):
        served([X[:2], [10, 3]])
    with pytest.raises(TypeError, match=r"the pair `\(x, groups\)`"):
        served(X)
    tensors = list(map(keras.ops.convert_to_tensor, [X[:2], np.array([10, 3])]))
    if ON_JAX:
        found = served(tensors)
        assert np.isnan(found["price_low"][:, 0]).tolist() == [False, True]
        assert found["kind_set"][1].all()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Received:\] \[3\]"):
            served(tensors)


@only_tensorflow
def test_the_calibrated_ends_have_gradients(cases):
    conformal, x = cases["plain"][0], tf.Variable(X[:1])
    served = conformal.as_model(level=0.8)
    with tf.GradientTape() as tape:
        high = served(x)["price_high"]
    steps = X[:1] + 1e-2 * np.vstack([np.eye(4), -np.eye(4)])
    above, below = conformal.interval(steps, 0.8)["price"][1].reshape(2, 4)
    np.testing.assert_allclose(tape.gradient(high, x)[0], (above - below) / 2e-2, rtol=1e-2)


@only_tensorflow
def test_text_inputs_and_text_groups_are_exported(tmp_path):
    (posterior, x), groups = posteriors.strings_and_heads(), np.array([*"aaabbbb"], object)
    y = {"price": np.arange(7.0), "kind": np.arange(7) % 3}
    conformal = bdl.conformalize(posterior, x, y, groups=groups)
    conformal.as_model(level=0.7).export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    expected = conformal.interval(x, 0.7, groups=groups)["price"][1]
    assert_same(served.serve([x, groups]), {"price_high": expected})
    with pytest.raises(tf.errors.InvalidArgumentError, match="west"):
        served.serve([x, np.array([*"aaabbb", "west"], object)])


@only_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("runtime", runtimes.ALL)
def test_another_process_decides_the_same(runtime, cases, tmp_path):
    models, inputs = {}, {}
    for name in ("plain", "by_group", "abstention"):
        calibrated, groups, options = cases[name]
        models[name] = calibrated.as_model(**options)
        inputs[name] = X if groups is None else {"x": X, "groups": groups}
    for name, found in runtimes.run_exported(runtime, models, inputs, tmp_path).items():
        assert_same(found, answers(*cases[name][:2]))


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=600), "groups": rng.choice(["a", "b"], 600)})
    return frame, frame["size"] + rng.normal(0, 0.3, 600)


def linear(features, outputs):
    return keras.Sequential([keras.Input((features,)), keras.layers.Dense(outputs)])


def fitted(kind, x, y):
    return kind(linear, chains=1, epochs=100, random_state=0).fit(x[:200], y[:200])


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")
def test_a_classifier_is_calibrated_in_its_own_labels(table, tmp_path):
    x, y = table[0], pd.Series(np.where(table[1] > 1, "large", "fits"))
    classifier = fitted(bdl.sklearn.BayesianClassifier, x, y)
    x, y = x[200:], y[200:]
    bdl.calibrate_abstention(classifier, x, y).save(tmp_path / "abstention")
    answer, abstain = bdl.Abstention.load(tmp_path / "abstention").decide(x, 0.05)
    np.testing.assert_array_equal(answer, classifier.predict(x))
    assert np.mean((answer != y)[~abstain]) < 0.05 < abstain.mean()
    conformal = bdl.conformalize(classifier, x, y, by_class=True, groups=x["groups"])
    sets = conformal.sets(x, groups=x["groups"])
    assert holds(sets, (y == "large").to_numpy(int))[y == "large"].mean() >= 0.9
    served = conformal.as_model()
    np.testing.assert_array_equal(served([x[["groups", "size"]], x["groups"]])["set"], sets)
    with pytest.raises(ValueError, match="of the class 'large' in the group 'a'"):
        conformal.sets(x, 0.99, groups=x["groups"])
    with pytest.raises(ValueError, match="Received: 'huge'"):
        bdl.conformalize(classifier, x[:1], ["huge"])
    if not ON_JAX:
        served.export(tmp_path / "served", verbose=False)
        columns = {"size": x["size"].to_numpy("float32"), "groups": x["groups"].to_numpy(object)}
        loaded = tf.saved_model.load(tmp_path / "served")
        np.testing.assert_array_equal(loaded.serve([columns, columns["groups"]])["set"], sets)


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")
def test_a_regressor_is_calibrated_in_the_shape_of_its_predictions(table):
    x, y = table[0], pd.to_timedelta(table[1], "s")
    with pytest.raises(TypeError, match="that is fitted"):
        bdl.conformalize(bdl.sklearn.BayesianRegressor(), x, y)
    conformal = bdl.conformalize(fitted(bdl.sklearn.BayesianRegressor, x, y), x[201:], y[201:])
    assert is_inside(conformal.interval(x[201:]), table[1][201:].to_numpy()).sum() in (359, 360)
