"""The summary names each fault, and nothing on a sound run."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from benchmarks import diagnostics as networks
from tests import problems, synthetic
from tests.backends import tf
from tfp_bdl.diagnostics import summary


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    ("name", "task", "seed"),
    [
        ("SGHMC", "classifier", 1),
        ("cyclical", "regression", 2),
        ("cold, cyclical", "classifier", 3),
        ("SGHMC, large step", "classifier", 4),
        ("SGLD, large step", "regression", 5),
        ("wrong num_data", "classifier", 6),
        ("tiny step after Adam", "regression", 7),
    ],
)
def test_real_runs_of_a_network(name, task, seed):
    run = networks.RUNS[name]
    assert kinds(networks.diagnose(task, run, seed)) == list(run.expected[:1])


@pytest.mark.parametrize("options", [{}, {"correlation": 0.3}, {"per_cycle": 4}])
def test_exact_draws_raise_no_alarm_on_many_seeds(options):
    problem = synthetic.Regression()
    for _ in range(10):
        posterior = bdl.Posterior.merge([problem.chain(24, **options) for _ in range(2)])
        assert summary(posterior, problem.x).ok


@pytest.mark.parametrize(
    ("options", "expected", "words"),
    [
        ({"variance": 0}, "stuck", "same predictions"),
        ({"variance": 1e-3}, "stuck", "single free weight"),
        ({"variance": 1e-3, "temperature": 1e-3}, None, "Nothing looks wrong"),
        ({"correlation": 0.98}, "slow", "independent ones"),
        ({"num_data": 1000, "examples": (96, 128)}, "num_data", "too narrow"),
        ({"num_data": 155, "examples": (64, 96)}, None, "without momentum"),
        ({"kinetic": [("a", 100.0, 100), ("b", 20.0, 10)]}, "hot", "'b' is 2 times"),
        ({"kinetic": [("a", 50.0, 100)]}, "cold", "sample for longer"),
        ({"kinetic": [("a", 1.6, 1)]}, None, "1.6"),  # So few terms can be that far off by chance.
        ({"kinetic": [("a", 50.0, 100)], "temperature": 0.0}, None, "none above zero"),
    ],
)
def test_faults_that_the_draws_alone_show(options, expected, words):
    problem = synthetic.Regression()
    report = summary(problem.chain(40, **options), problem.x)
    assert kinds(report) == ([expected] if expected else [])
    assert words in " ".join(str(report).split())
    assert not expected or repr(report.findings[0]).startswith(f"Finding(kind={expected!r}, ")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"variance": 5}, "hot"), ({"variance": 0.1}, "cold"), ({"shift": 3}, "slow")],
)
def test_faults_that_the_gradients_show(options, expected):
    problem = synthetic.Regression()
    posterior = problem.chain(20, **options)
    assert summary(posterior, problem.x).ok
    assert kinds(summary(posterior, problem.x, training_data=(problem.x, problem.y))) == [expected]


@pytest.mark.parametrize(
    ("options", "expected"), [({"shift": 2}, "disagreement"), ({"variance": 0.02}, "stuck")]
)
def test_one_chain_among_others(options, expected):
    problem = synthetic.Regression()
    report = summary(problem.chain(40).merge(problem.chain(50, **options)), problem.x)
    assert kinds(report) == [expected]
    assert expected == "disagreement" or report.findings[0].problem.startswith("In chain 1.")


def test_a_few_cycles_that_drift_are_told_from_ones_that_jump():
    rng, x = np.random.default_rng(0), np.eye(8)
    for centres, expected in [(np.outer(range(4), x[0]), ["slow"]), (x[:4], [])]:
        kernels = np.repeat(centres, 4, axis=0) + 0.01 * rng.normal(size=(16, 8))
        assert kinds(summary(synthetic.posterior(kernels, per_cycle=4), x)) == expected


def test_a_doubtful_num_data_that_fit_saw_is_found_after_loading(tmp_path):
    (x, y), model = problems.classification(), problems.dense()
    model.compile(bdl.optimizers.SGLD(0.01, num_data=480), bdl.likelihoods.Categorical())
    part = tf.data.Dataset.from_tensor_slices((x, y)).take(len(x)).batch(16)
    collector = bdl.callbacks.SampleCollector(directory=tmp_path)
    with pytest.warns(bdl.BayesWarning, match="num_data"):
        problems.fit(model, part, epochs=2, callbacks=[collector])
    report = summary(bdl.Posterior.load(tmp_path), x)
    assert kinds(report) == ["num_data"]
    assert "too narrow" in report.findings[0].problem


def test_a_variational_model_s_num_data_is_counted():
    x, y = problems.classification()
    model = keras.Sequential([keras.Input((4,)), bdl.layers.MeanFieldDense(3, num_data=480)])
    posterior = bdl.Posterior.from_model(
        model, num_draws=4, likelihood=bdl.likelihoods.Categorical()
    )
    report = summary(posterior, x, training_data=bdl.batches(x, y, batch_size=20))
    assert kinds(report) == ["num_data"]
    assert "has 48 examples" in report.findings[0].problem


@pytest.mark.filterwarnings("ignore:The best temperature")
def test_several_heads_and_masked_steps():
    tokens = keras.Input((3,), dtype="int32")
    steps = keras.layers.Embedding(4, 2, mask_zero=True)(tokens)
    pooled = keras.layers.GlobalAveragePooling1D()(steps)
    model = keras.Model(tokens, {"tags": steps, "size": keras.layers.Dense(1)(pooled)})
    x = np.array([[1, 2, 0], [3, 0, 0], [1, 3, 2], [2, 2, 0]])
    y = {"tags": x % 2, "size": x.sum(axis=1) / 3}
    losses = {"tags": bdl.likelihoods.Categorical(), "size": synthetic.NORMAL}
    posterior = problems.collect(model, x, y, losses, epochs=6).posterior
    r_hats = bdl.diagnostics.r_hat(posterior, x)
    np.testing.assert_array_equal(np.isnan(r_hats["tags"][..., 0]), x == 0)
    report = summary(posterior, x, training_data=(x, y))
    assert np.isfinite(list(report.statistics.values())).all()
    assert "configurational_temperature" in report.statistics
    data = bdl.diagnostics.to_arviz(posterior, x, y)
    assert set(data.posterior.data_vars) == {"tags", "size"}
    joint = np.log(np.exp(data.log_likelihood["y"].values[0]).mean(axis=0))
    assert -joint.mean() == pytest.approx(posterior.evaluate(x, y)["nll"], rel=1e-5)
    # Two of three tags are the predicted ones, so that some temperature is best.
    tags = posterior.predict(x)["tags"].mean().argmax(-1)
    x, y = np.tile(x, (3, 1)), {"tags": np.r_[tags, tags, 1 - tags], "size": np.tile(y["size"], 3)}
    scaled = bdl.diagnostics.scale_temperature(posterior, x, y)
    assert scaled.likelihood.keys() == losses.keys()
    assert scaled.evaluate(x, y)["nll"] < posterior.evaluate(x, y)["nll"]
