"""The served model gives `Prediction`'s numbers, and their gradients."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import backends, posteriors
from tests.backends import only_tensorflow, tf, tfd
from tests.posteriors import IMAGES, ROWS, assert_agree, perturbed, summaries
from tfp_bdl import likelihoods
from tfp_bdl._base import checks


class Skewed(likelihoods.Normal):
    def distribution(self, outputs):
        return tfd.LogNormal(outputs, 1.0)


def operations(served):
    """The type of every operation in the graph, its loops included."""
    spec = tf.TensorSpec(served.input_shape)
    graph = tf.function(served).get_concrete_function(spec).graph.as_graph_def()
    return [node.op for function in graph.library.function for node in function.node_def]


@pytest.mark.slow
@pytest.mark.parametrize("source", posteriors.ALL)
def test_every_source_is_served_and_saved(source, tmp_path):
    posterior, x = source()
    expected = summaries(posterior.predict(x), 0.8)
    served, x = (
        posterior.as_model(level=0.8),
        keras.tree.map_structure(keras.ops.convert_to_tensor, x),
    )
    assert_agree(served(x), expected)
    served.save(tmp_path / "served.keras")
    loaded = keras.saving.load_model(tmp_path / "served.keras")
    assert_agree(loaded.predict(x, batch_size=2, verbose=0), expected)


@pytest.mark.parametrize(
    "likelihood",
    [
        likelihoods.Normal(1e-3),  # The 5% point falls in the gap between two of the 20 draws.
        likelihoods.Laplace(),
        likelihoods.StudentT(df=2.5),
        likelihoods.Poisson(),
        likelihoods.Categorical(),
        likelihoods.Bernoulli(),
        likelihoods.Tempered(likelihoods.StudentT(), 2.0),
        likelihoods.Tempered(likelihoods.Categorical(), 2.0),
        likelihoods.LogNormal(),
        likelihoods.ZeroInflated(likelihoods.LogNormal(0.5)),
        Skewed(),
    ],
    ids=repr,
)
def test_every_likelihood_agrees_with_prediction_and_finite_differences(likelihood):
    if isinstance(likelihood, Skewed):
        backends.require_tensorflow()
    posterior, _ = posteriors.regression(likelihood)
    served, direction = posterior.as_model(), ROWS[::-1]
    assert_agree(found := served(ROWS), summaries(posterior.predict(ROWS)))
    ahead, behind = (summaries(posterior.predict(ROWS + h * direction)) for h in (1e-3, -1e-3))
    for name in found:

        def first(x, name=name):
            return keras.ops.reshape(served(x)[name], [len(ROWS), -1])[:, 0]

        slope = np.sum(backends.gradient(first, np.float32(ROWS)) * direction, 1)
        expected = (ahead[name] - behind[name]).reshape(len(ROWS), -1)[:, 0] / 2e-3
        is_smooth = np.abs(expected) < 400  # A count's quantile may step between the two points.
        np.testing.assert_allclose(slope[is_smooth], expected[is_smooth], 1e-2, 2e-3, err_msg=name)


@pytest.mark.parametrize(
    "source", [posteriors.convolutional, posteriors.mean_field, posteriors.sde]
)
def test_gradients_pass_through_loops_and_random_layers(source):
    posterior, x = source()
    served, watched = posterior.as_model(), tf.Variable(x)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(served(watched)["stddev"])
    ahead, behind = (posterior.predict(x + h).stddev().sum() for h in (3e-3, -3e-3))
    slope = np.sum(tape.gradient(total, watched))
    assert slope == pytest.approx((ahead - behind) / 6e-3, rel=0.02, abs=1e-3)


def test_a_backbone_is_held_once_and_the_graph_does_not_grow():
    model, likelihood = posteriors.frozen_backbone(), likelihoods.Categorical(from_logits=False)
    head = sum(np.prod(v.shape) for v in model.trainable_weights)
    found = []
    for chains, draws in ((1, 2), (3, 7)):
        parts = [perturbed(model, likelihood, draws, seed=seed) for seed in range(chains)]
        served = bdl.Posterior.merge(parts).as_model()
        assert served.count_params() == model.count_params() - head + chains * draws * (head + 2)
        found.append(operations(served))
    assert found[0].count("Conv2D") == 1 and len(found[0]) == len(found[1])


def test_the_draws_of_a_small_dense_network_run_at_once_and_not_in_a_loop():
    found = operations(posteriors.regression()[0].as_model())
    assert "BatchMatMulV2" in found


def test_an_ensemble_of_one_architecture_is_one_graph():
    def size(members):
        models = [posteriors.mlp(layers.Dense(3)) for _ in range(members)]
        posterior = bdl.Posterior.merge([bdl.Posterior.from_model(m, num_draws=1) for m in models])
        return len(operations(posterior.with_likelihood(likelihoods.Categorical()).as_model()))

    assert size(2) == size(4)


@pytest.mark.parametrize("source", [posteriors.mean_field, posteriors.dropout])
def test_nothing_in_the_graph_draws_noise(source):
    assert not [op for op in operations(source()[0].as_model()) if "Random" in op or "Bit" in op]


def test_loading_or_setting_other_weights_renews_the_fixed_draws(tmp_path):
    (first, x), (second, _) = posteriors.mean_field(), posteriors.mean_field()
    served = first.as_model()
    own_weights, own_answers = served.get_weights(), keras.tree.map_structure(np.array, served(x))
    second.as_model().save_weights(tmp_path / "other.weights.h5")
    served.load_weights(tmp_path / "other.weights.h5")
    assert_agree(served(x), summaries(second.predict(x)))
    served.set_weights(own_weights)
    assert_agree(served(x), own_answers)


def test_it_neither_follows_the_model_nor_needs_the_store(tmp_path):
    model = posteriors.frozen_backbone()
    perturbed(model, likelihoods.Categorical(from_logits=False)).save(tmp_path / "store")
    posterior = bdl.Posterior.load(tmp_path / "store", model=model)
    expected, served = summaries(posterior.predict(IMAGES)), posterior.as_model()
    model.set_weights([0 * each for each in model.get_weights()])
    (tmp_path / "store").rename(tmp_path / "gone")
    assert_agree(served(IMAGES), expected)


def test_what_cannot_be_served_is_refused(monkeypatch):
    posterior, _ = posteriors.chains_on_a_backbone()
    with pytest.raises(ValueError, match="takes logits"):
        posterior.with_likelihood(likelihoods.Categorical()).as_model()
    with pytest.raises(ValueError, match="needs a `likelihood`"):
        posterior.with_likelihood(None).as_model()
    with pytest.raises(ValueError, match="`level` must be"):
        posterior.as_model(level=90)
    with pytest.raises(TypeError, match=r"as_model\(\)"):
        tf.function(posterior.predict_draws)(IMAGES[:1] + tf.zeros(1))
    for large, size in ((posterior, 16_000), (posteriors.mean_field()[0], 100_000)):
        monkeypatch.setattr(checks, "total_memory", lambda size=size: size)
        with pytest.raises(MemoryError, match=r"posterior\[::3\]"):
            large.as_model()


def reversing(x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: -upstream))(x)


@only_tensorflow
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_custom_gradient_is_kept_and_tells_members_apart(is_traced):
    function = tf.function(reversing) if is_traced else reversing

    def member(function):
        body = [layers.Lambda(function), layers.Dense(1, kernel_initializer="ones")]
        model = keras.Sequential([keras.Input((1,)), *body])
        return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihoods.Normal(1.0))

    plain = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream))
    served, x = (
        member(plain).merge(member(function)).reweight([1, 3]).as_model(),
        tf.Variable([[1.0]]),
    )
    with tf.GradientTape() as tape:
        mean = served(x)["mean"]
    assert tape.gradient(mean, x) == -0.5


def test_a_recurrent_model_under_a_persistent_tape_and_second_derivatives():
    body = [layers.Reshape((4, 1)), layers.LSTM(2), layers.Dense(1)]
    recurrent = perturbed(keras.Sequential([keras.Input((4,)), *body]), likelihoods.Normal(1.0), 3)
    dense, x = (
        perturbed(posteriors.mlp(layers.Dense(1, "silu")), likelihoods.Normal(1.0)),
        tf.Variable(ROWS),
    )
    of_recurrent, of_dense = recurrent.as_model(), dense.as_model()
    with tf.GradientTape(persistent=True) as outer:
        first = of_recurrent(x)["mean"]
        with tf.GradientTape() as inner:
            mean = of_dense(x)["mean"]
        slope = inner.gradient(mean, x)
    low, middle, high = (dense.predict(ROWS + h).mean().sum() for h in (-0.03, 0, 0.03))
    assert np.sum(outer.gradient(slope, x)) == pytest.approx(
        (low - 2 * middle + high) / 0.03**2, rel=0.02
    )
    low, high = (recurrent.predict(ROWS + h).mean().sum() for h in (-0.01, 0.01))
    assert np.sum(outer.gradient(first, x)) == pytest.approx((high - low) / 0.02, rel=0.01)


def test_members_must_agree_on_their_inputs_and_optional_ones_stay_optional():
    def member(order):
        inputs = {name: keras.Input((4,), name=name, optional=name == "b") for name in order}
        first = layers.Lambda(lambda pair: pair[0])([inputs["a"], inputs["b"]])
        model = keras.Model(list(inputs.values()), layers.Dense(1)(first))
        return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihoods.Normal(1.0))

    posterior = member("ab")
    assert_agree(posterior.as_model()([ROWS, None]), summaries(posterior.predict((ROWS, None))))
    with pytest.raises(ValueError, match="in one order"):
        posterior.merge(member("ba")).as_model()
