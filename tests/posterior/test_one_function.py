"""A draw stays one function: in copies, after edits of the model, in any batch and in threads."""

import collections
import copy
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import only_tensorflow, tf
from tfp_bdl import Posterior

X, Y = problems.classification()
LIKELIHOOD = bdl.likelihoods.Categorical()
layers = keras.layers


def network(*hidden):
    normalization = layers.Normalization()
    normalization.adapt(3 * X + 1)
    return keras.Sequential([keras.Input((4,)), normalization, *hidden, layers.Dense(3)])


def collected(model, **options):
    return problems.collect(model, X, Y, LIKELIHOOD, every=2, **options).posterior


def drawn(model):
    return Posterior.from_model(model, num_draws=3, likelihood=LIKELIHOOD, seed=0)


def point(model):
    return Posterior.from_model(model, num_draws=1, likelihood=LIKELIHOOD)


def from_chain(model):
    rng = np.random.default_rng(0)
    states = [rng.normal(size=(3, *weight.shape)) for weight in model.trainable_weights]
    return Posterior.from_chain(model, states, likelihood=LIKELIHOOD)


def sampled(model):
    with pytest.warns(bdl.BayesWarning, match="too few"):
        return bdl.sample(model, X, Y, likelihood=LIKELIHOOD, chains=1, epochs=40, verbose=0)[:3]


def loaded(model, folder):
    collected(model, directory=folder)
    return Posterior.load(folder, model=model)


def dense():
    return layers.Dense(5, "tanh")


def sde_block():
    return bdl.layers.SDEBNN(bdl.layers.dense_dynamics(4, units=[3]), num_data=48, num_steps=2)


SOURCES = {
    "collector": (dense, lambda model, _: collected(model)),
    "store": (dense, lambda model, folder: collected(model, directory=folder)),
    "load": (dense, loaded),
    "sample": (dense, lambda model, _: sampled(model)),
    "chain": (dense, lambda model, _: from_chain(model)),
    "merged": (dense, lambda model, _: from_chain(model).merge(point(model))),
    "dropout": (lambda: layers.Dropout(0.5), lambda model, _: drawn(model)),
    "mean field": (lambda: bdl.layers.MeanFieldDense(5, num_data=48), lambda m, _: drawn(m)),
    "sde": (sde_block, lambda model, _: drawn(model)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_numbers_by_every_route(source, tmp_path):
    keras.utils.set_random_seed(0)
    make_layer, make_posterior = SOURCES[source]
    model = network(make_layer())
    posterior = make_posterior(model, tmp_path / "run")
    untouched = pickle.dumps(posterior)

    model.layers[-1].activation = keras.activations.relu
    model.layers[0].adapt(X - 5)
    model.pop()
    model.add(layers.Dense(7))
    with ThreadPoolExecutor(3) as pool:  # They race to trace it.
        routes = dict(enumerate(pool.map(posterior.predict_draws, [X] * 3)))
    routes["small batches"] = posterior.predict_draws(X, batch_size=5)
    routes["deepcopy"] = copy.deepcopy(posterior).predict_draws(X)
    routes["pickle"] = pickle.loads(pickle.dumps(posterior)).predict_draws(X)
    posterior.save(tmp_path / "saved")
    routes["saved"] = Posterior.load(tmp_path / "saved").predict_draws(X)

    expected = pickle.loads(untouched).predict_draws(X)
    assert expected.std(axis=0).min() > 1e-6
    for name, outputs in routes.items():
        np.testing.assert_allclose(outputs, expected, atol=1e-5, err_msg=str(name))


def test_a_pickle_needs_neither_its_store_nor_registered_classes(tmp_path):
    model = keras.Sequential([keras.Input((4,)), Traced(), layers.Lambda(lambda x: 2 * x)])
    with pytest.warns(bdl.BayesWarning, match="will need `model=`.*lambda"):
        posterior = collected(model, directory=tmp_path)
    pickled = pickle.dumps(posterior)
    expected = 2 * X @ problems.weight_draws(posterior)
    for path in tmp_path.glob("*/*.npz"):
        path.unlink()
    np.testing.assert_allclose(pickle.loads(pickled).predict_draws(X), expected, atol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_copied_collector_has_the_samples_and_carries_on(duplicate, on_disk, tmp_path):
    model = network()
    collector = problems.collect(
        model, X, Y, LIKELIHOOD, every=2, directory=tmp_path if on_disk else None
    )
    expected = collector.posterior.predict_draws(X)
    other = duplicate(collector)
    np.testing.assert_allclose(other.posterior.predict_draws(X), expected, atol=1e-6)
    problems.fit(model, bdl.batches(X, Y, batch_size=16), callbacks=[other])
    assert (other.posterior.steps, collector.posterior.steps) == ([2, 4, 6, 8], [2, 4, 6])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copied_target_has_the_same_density(duplicate):
    target = bdl.mcmc.ModelTarget(network(dense()), likelihood=LIKELIHOOD)
    state = [2 * part + 0.1 for part in target.initial_state]
    expected = target.target_log_prob_fn(X, Y)(*state)
    other = duplicate(target)
    assert other.target_log_prob_fn(X, Y)(*state).numpy() == pytest.approx(expected.numpy())
    np.testing.assert_array_equal(other.initial_state[0], target.initial_state[0])


class Traced(keras.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 3))

    @tf.function
    def call(self, inputs):
        return tf.matmul(inputs, self.kernel)


class HoldsTrace(Traced):
    def __init__(self, **options):
        super().__init__(**options)
        self.multiply = tf.function(self._multiply)

    def _multiply(self, inputs):
        return tf.matmul(inputs, self.kernel)

    def call(self, inputs):
        return self.multiply(inputs)


@pytest.mark.parametrize("layer", [Traced, HoldsTrace])
def test_a_layers_own_tf_function_reads_the_draw(layer):
    model = keras.Sequential([keras.Input((4,)), layer()])
    posterior = collected(model)
    expected = X @ problems.weight_draws(posterior)
    np.testing.assert_allclose(posterior.predict_draws(X), expected, atol=1e-5)
    target = bdl.mcmc.ModelTarget(model)
    np.testing.assert_allclose(target.log_likelihood_fn(tf.zeros((4, 3)), (X, Y)), -np.log(3), 1e-6)
    assert np.isfinite(model(X)).all()  # Its own traces are unharmed.


def test_a_trace_outside_the_model_is_refused_where_it_would_be_wrong():
    layer = layers.Dense(3, use_bias=False)
    model = keras.Sequential([keras.Input((4,)), layer])
    spec = tf.TensorSpec([None, 4])
    trace = tf.function(lambda x: tf.matmul(x, layer.kernel)).get_concrete_function(spec)
    layer.call = lambda inputs, **_: trace(inputs)
    np.testing.assert_allclose(point(model).predict_draws(X)[0], model(X), atol=1e-6)
    with pytest.raises(ValueError, match=r"reads \['.*kernel'\] as they are now"):
        from_chain(model).predict_draws(X)
    with pytest.raises(ValueError, match="as they are now"):
        bdl.mcmc.ModelTarget(model, likelihood=LIKELIHOOD).log_likelihood_fn(np.eye(4, 3), (X, Y))
    with pytest.raises(ValueError, match="as they are now"):
        sampled(model)


def test_a_layer_may_map_a_function_that_needs_autograph():
    def clipped(row):
        if tf.reduce_sum(row) < 0:
            row = 0 * row
        return row

    model = keras.Sequential(
        [keras.Input((4,)), layers.Lambda(lambda x: tf.map_fn(clipped, x), (4,))]
    )
    [found] = Posterior.from_model(model, num_draws=1).predict_draws(X)
    np.testing.assert_array_equal(found, X * (X.sum(axis=1, keepdims=True) >= 0))


@only_tensorflow
def test_autograph_does_not_rewrite_the_pass_which_would_take_a_second():
    files = []

    class Looking(layers.Identity):
        def call(self, x):
            files.extend(frame.filename for frame in traceback.extract_stack())
            return x

    drawn(network(layers.Dropout(0.5), Looking())).predict_draws(X)
    assert any("autograph" in name for name in files)
    assert not any("autograph_generated" in name for name in files)


class CallSites(keras.Model):
    """Its three outputs drop always, in training, and never."""

    def __init__(self):
        super().__init__()
        self.dropout, self.built = layers.Dropout(0.5), True

    def call(self, x, training=None):
        return [self.dropout(x, training=mode) for mode in (True, training, False)]


@pytest.mark.parametrize(("dropout", "expected"), [(False, [1, 0, 0]), (True, [1, 1, 0])])
def test_dropout_acts_as_its_call_site_says(dropout, expected):
    posterior = Posterior.from_model(CallSites(), num_draws=1, dropout=dropout, seed=0)
    heads = np.array(posterior.predict_draws(np.ones((4, 64), "float32")))[:, 0]
    assert [(head == 0).any() for head in heads] == expected
    assert (heads == heads[:, :1]).all()  # One mask for all the examples.


@pytest.mark.skipif(problems.IS_OLD_KERAS, reason="It overrides a functional model's call sites.")
def test_dropout_that_never_acts_in_training_gives_no_draws():
    backbone, inputs = keras.Sequential([dense(), layers.Dropout(0.5)]), keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(3)(backbone(inputs, training=False)))
    with pytest.raises(ValueError, match="Every draw would be the same"):
        drawn(model).predict_draws(X)


def test_predicting_leaves_nothing_in_the_model_for_another_thread_to_find():
    model, seen = network(layers.Dropout(0.2)), []
    normalization, posterior = model.layers[0], drawn(model)
    mean = normalization.mean

    def look(frame, event, argument):
        seen.append(normalization.mean is mean)

    sys.setprofile(look)
    try:
        posterior.predict_draws(X)
    finally:
        sys.setprofile(None)
    assert seen
    assert all(seen)


Parts = collections.namedtuple("Parts", ["stack", "last"])


class Introspective(keras.Model):
    """It keeps its layers in several containers, and asks what they are."""

    def __init__(self):
        super().__init__()
        self.stack, self.last = (
            [layers.Dense(4), layers.Dropout(0.2), layers.Dense(4)],
            layers.Dense(3),
        )
        self.parts, self.skipped = Parts(self.stack, self.last), {self.stack[2]}

    def call(self, x):
        for layer in self.parts.stack:
            if isinstance(layer, layers.Dropout):
                x = layer(x)
            else:
                x = tf.tanh(layer(x)) + (x if layer in self.skipped else 0)
        return self.parts.last(x)


def test_the_copy_that_predicts_answers_as_the_model_does():
    model = Introspective()
    expected = model(X)
    found = Posterior.from_model(model, num_draws=1).predict_draws(X)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)
