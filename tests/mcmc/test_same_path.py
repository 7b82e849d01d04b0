"""A kernel and its optimizer, given the same noise and batches, take the same path."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import problems
from tfp_bdl import mcmc
from tfp_bdl._backend import noise
from tfp_bdl.mcmc._randomness import Randomness
from tfp_bdl.optimizers import _update

SIZE, BATCH_SIZE, STEPS = 40, 10, 6
PRIOR = {"kernel": bdl.priors.Normal(0.5), "bias": bdl.priors.StudentT(2.0)}
SHARED = {"num_data": SIZE, "prior": PRIOR}


def cycles(peak):
    return bdl.schedules.Cyclical(peak, steps_per_cycle=4, exploration=0.5)


def fisher_pair(diagonal):
    options = {"alpha": 1.5, "diagonal": diagonal, "adaptation_steps": 4}
    return (
        lambda: bdl.optimizers.SGFS(**SHARED, **options, shuffled_epochs=False),
        mcmc.StochasticGradientFisherScoring,
        options,
    )


@pytest.mark.parametrize(
    ("make_optimizer", "kind", "options"),
    [
        (
            lambda: bdl.optimizers.SGLD(bdl.schedules.Polynomial(0.1), **SHARED, temperature=0.5),
            mcmc.StochasticGradientLangevinDynamics,
            {"step_size": bdl.schedules.Polynomial(0.1 / SIZE), "temperature": 0.5},
        ),
        (
            lambda: bdl.optimizers.SGHMC(cycles(0.1), **SHARED, momentum=0.8),
            mcmc.StochasticGradientHamiltonianMonteCarlo,
            {"step_size": cycles(0.1 / SIZE), "momentum": 0.8},
        ),
        fisher_pair(diagonal=False),
        fisher_pair(diagonal=True),
    ],
)
def test_same_path(make_optimizer, kind, options, monkeypatch):
    phase = tf.Variable(0.0)

    def normal_at(positions, key, step, dtype):
        return tf.cast(tf.sin(tf.cast(positions, tf.float32) + phase), dtype)

    def normals(_, parts):
        return [noise.normal(part.shape, tf.zeros(2, tf.uint32)) for part in parts]

    # Both sides cache their traces, so the test goes around those caches.
    monkeypatch.setattr(noise, "normal_at", normal_at)
    monkeypatch.setattr(_update, "_shared_advance", _update._shared_advance.__wrapped__)
    monkeypatch.setattr(Randomness, "normals", normals)
    monkeypatch.setattr(Randomness, "repeated_normals", lambda _, part, n: normals(_, [part] * n))
    x, y = problems.classification(SIZE, classes=2)
    model = problems.dense(1)
    model.compile(make_optimizer(), bdl.likelihoods.Bernoulli())
    bdl.optimizers.SGFS.prepare(model)
    target = mcmc.ModelTarget(model, prior=PRIOR)
    kernel = kind(
        target.log_prior_fn, target.log_likelihood_fn, (x, y), batch_size=BATCH_SIZE, **options
    )
    start = state = target.initial_state
    results = kernel.bootstrap_results(state)
    batches, take = [], kernel._target.table.take
    kernel._target.table.take = lambda rows: batches.append(take(rows)) or batches[-1]
    for step in range(STEPS):
        phase.assign(step + 1)
        state, results = kernel.one_step(state, results, seed=0)
        model.train_on_batch(*batches[-1])
        for part, weight in zip(state, model.get_weights(), strict=True):
            np.testing.assert_allclose(part, weight, atol=2e-5)
    assert keras.ops.norm(state[0] - start[0]) > 0.1
