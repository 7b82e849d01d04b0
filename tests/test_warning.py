"""Every warning is a `BayesWarning`, and names the line of the user's own call."""

import inspect

import pytest

import tfp_bdl as bdl
from tests import methods
from tests.backends import tf
from tests.methods import X, Y


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: methods.compiled(bdl.optimizers.SGLD(0.01, num_data=2400)), "num_data"),
        (lambda: methods.compiled("sgd", [bdl.layers.MeanFieldDense(2, num_data=1)]), "num_data"),
        (lambda: methods.compiled("sgd", [*map(with_one_seed, (2, 2))]), "share a `seed`"),
    ],
    ids=["from a callback", "from a metric", "from the traced step"],
)
def test_it_points_at_the_call_of_fit(make, words):
    model, data = make(), bdl.batches(X, Y, batch_size=8)
    with pytest.warns(bdl.BayesWarning, match=words) as seen:
        model.fit(data, callbacks=[bdl.callbacks.SampleCollector()], shuffle=False, verbose=0)
    line = inspect.currentframe().f_lineno - 1
    ours = [each for each in seen if each.category is bdl.BayesWarning]
    assert {(each.filename, each.lineno) for each in ours} == {(__file__, line)}


def with_one_seed(units):
    return bdl.layers.MeanFieldDense(units, num_data=len(X), seed=1)


def test_from_a_traced_function_it_points_at_a_real_file():
    kernel = bdl.mcmc.StochasticGradientLangevinDynamics(lambda w: -(w**2), step_size=0.1, seed=1)

    @tf.function
    def step(state):
        return kernel.one_step(state, kernel.bootstrap_results(state), seed=(1, 2))

    with pytest.warns(bdl.BayesWarning, match="seed") as seen:
        step(0.0)
    assert {each.filename for each in seen if each.category is bdl.BayesWarning} == {__file__}
