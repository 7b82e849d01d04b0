"""Wherever Ctrl-C lands in `fit` on JAX, the model keeps the weights of its last whole step."""

import signal
from concurrent import futures

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, methods, problems
from tests.methods import SIZE, X, Y

pytestmark = backends.only_jax

USERS = {
    "sampler": lambda: (methods.compiled(bdl.optimizers.SGHMC(0.01, num_data=SIZE)), []),
    "VSGD": lambda: (methods.compiled(bdl.optimizers.VSGD()), []),
    "layer": lambda: (methods.compiled("sgd", methods.mean_field()), []),
    "collector": lambda: (methods.compiled("sgd"), [bdl.callbacks.SampleCollector()]),
}


@pytest.fixture(autouse=True)
def _default_handler():
    """A process that a shell starts in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press():
    signal.raise_signal(signal.SIGINT)


def press_after(model, kind, calls):
    """In the call of that number, just after the step has used up the model's arrays."""
    getattr(model, f"make_{kind}_function")()
    step, count = getattr(model, f"{kind}_function"), iter(range(1, 100))

    def pressing(state, iterator):
        results = step(state, iterator)
        if next(count) == calls:
            assert state[0][0].is_deleted()
            press()
        return results

    setattr(model, f"{kind}_function", pressing)


def fit(model, callbacks=(), **options):
    data = bdl.batches(X, Y, batch_size=6, seed=0).repeat()
    problems.fit(model, data, callbacks=callbacks, **{"steps_per_epoch": 4} | options)


def assert_has_taken(model, steps):
    assert model.optimizer.iterations.numpy() == steps
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("user", USERS)
def test_in_the_first_step_and_in_a_later_fit(user):
    model, callbacks = USERS[user]()
    for calls, steps in ((1, 1), (3, 4)):
        press_after(model, "train", calls)
        with pytest.raises(KeyboardInterrupt):
            fit(model, callbacks)
        assert_has_taken(model, steps)
        callbacks = [type(each)() for each in callbacks]


def test_in_validation_and_the_chain_is_that_of_a_run_left_alone():
    (model, _), _, (alone, _) = (
        USERS["sampler"](),
        keras.utils.set_random_seed(0),
        USERS["sampler"](),
    )
    press_after(model, "test", 1)
    with pytest.raises(KeyboardInterrupt):
        fit(model, epochs=2, validation_data=(X, Y))
    assert_has_taken(model, 4)
    fit(alone)
    np.testing.assert_equal(model.get_weights(), alone.get_weights())


def test_while_keras_empties_the_variables(monkeypatch):
    def purge(model, **parts):
        original(model, **parts)
        press()

    (model, _), original = USERS["layer"](), keras.Model._purge_model_variables
    monkeypatch.setattr(keras.Model, "_purge_model_variables", purge)
    with pytest.raises(KeyboardInterrupt):
        fit(model)
    assert_has_taken(model, 0)


def test_a_wait_for_data_is_cut_short_at_once():
    def batches():
        yield from [(X, Y)] * 5
        press()
        pytest.fail("Ctrl-C was held back")

    model, _ = USERS["sampler"]()
    with pytest.raises(KeyboardInterrupt):
        problems.fit(model, batches())
    steps = model.optimizer.iterations.numpy()
    assert 0 < steps <= 5  # Keras may read ahead.
    assert_has_taken(model, steps)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_one_that_python_ignores_in_a_finaliser_still_ends_the_run():
    class Pressing:
        def __del__(self):
            press()

    def finalising(state, iterator):
        Pressing()
        return step(state, iterator)

    model, _ = USERS["sampler"]()
    model.make_train_function()
    step, model.train_function = model.train_function, finalising
    with pytest.raises(KeyboardInterrupt):
        fit(model)
    assert_has_taken(model, 1)


def test_the_users_handler_is_called_and_kept_and_another_thread_needs_none():
    def handler(*_):
        calls.append(signal.getsignal(signal.SIGINT))

    (model, _), calls = USERS["sampler"](), []
    press_after(model, "train", 2)
    before = signal.signal(signal.SIGINT, handler)
    try:
        fit(model)
        assert calls == [handler] and signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
    with futures.ThreadPoolExecutor() as pool:
        pool.submit(fit, model).result()
    assert_has_taken(model, 8)
