"""Every warning is a `BayesWarning`, and names the line of the user's own call."""

import inspect

import pytest

import tfp_bdl as bdl
from tests import methods
from tests.backends import tf
from tests.methods import X, Y


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"class_weight": {0: 2.0}, "callbacks": [bdl.callbacks.SampleCollector()]}, "calibrated"),
        ({"batch_size": 8, "shuffle": False}, "same batches"),
    ],
    ids=["from a callback", "from the optimizer"],
)
def test_it_points_at_the_call_of_fit(options, words):
    model = methods.compiled(bdl.optimizers.SGLD(0.01, num_data=len(X)))
    with pytest.warns(bdl.BayesWarning, match=words) as seen:
        model.fit(X, Y, verbose=0, **options)
    line = inspect.currentframe().f_lineno - 1
    ours = [each for each in seen if each.category is bdl.BayesWarning]
    assert {(each.filename, each.lineno) for each in ours} == {(__file__, line)}


def test_from_a_traced_function_it_points_at_a_real_file():
    kernel = bdl.mcmc.StochasticGradientLangevinDynamics(lambda w: -(w**2), step_size=0.1, seed=1)

    @tf.function
    def step(state):
        return kernel.one_step(state, kernel.bootstrap_results(state), seed=(1, 2))

    with pytest.warns(bdl.BayesWarning, match="seed") as seen:
        step(0.0)
    assert {each.filename for each in seen if each.category is bdl.BayesWarning} == {__file__}
