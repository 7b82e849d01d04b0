"""The solver under JAX's own transformations."""

import gc

import numpy as np
import pytest

from tests import tensors as xp
from tests.backends import only_jax
from tfp_bdl import sde

jax = pytest.importorskip("jax")
pytestmark = only_jax


def end(rate, key, final_time=1.0, **options):
    drift, diffusion = (lambda t, y: xp.sin(y) - rate * y), (lambda t, y: 0.3 * rate * xp.cos(y))
    options |= {"noise": "diagonal", "calculus": "stratonovich", "final_time": final_time}
    return sde.solve(drift, diffusion, xp.ones([2]), seed=key, **options).states.sum()


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 0.25},
        {"step_size": 0.25, "gradient": "adjoint"},
        {"step_size": 0.25, "gradient": "reversible"},
        {"rtol": 0.05, "max_steps": 200},
    ],
)
def test_vmap_gives_each_members_own_value_and_gradient_in_any_nesting(options):
    def one(rate, key):
        return end(rate, key, **options)

    rates, keys = xp.tensor([0.5, 1, 2]), jax.random.split(jax.random.key(0), 3)
    alone = jax.jit(jax.value_and_grad(one))
    values, slopes = np.transpose([alone(*pair) for pair in zip(rates, keys, strict=True)])
    found = jax.jit(jax.vmap(jax.value_and_grad(one)))(rates, keys)
    np.testing.assert_allclose(found, [values, slopes], rtol=1e-4, atol=1e-5)
    outside = jax.grad(lambda rates: jax.jit(jax.vmap(one))(rates, keys).sum())(rates)
    np.testing.assert_allclose(outside, slopes, rtol=1e-4, atol=1e-5)


def test_under_vmap_each_member_has_its_own_times_and_status():
    def one(time):
        options = {"final_time": time, "step_size": 0.1, "max_steps": 20, "seed": 0}
        return sde.solve(lambda t, y: -y, 0, 1.0, **options)

    results = jax.vmap(one)(xp.tensor([0.5, 2, 3]))
    np.testing.assert_allclose(results.states[:, 0], [*np.exp([-0.5, -2]), np.nan], rtol=5e-3)
    assert results.status.tolist() == [0, 0, sde.Status.MAX_STEPS]


def test_a_state_that_is_sharded_over_devices_follows_the_same_path():
    def run(y):
        return sde.solve(lambda t, y: -(y**3), 0.5, y, rtol=0.01, gradient="adjoint", seed=0).states

    mesh, y = (
        jax.sharding.Mesh(jax.devices(), ("batch",)),
        xp.tensor(np.arange(8).reshape(4, 2) / 8),
    )
    sharded = jax.device_put(y, jax.sharding.NamedSharding(mesh, jax.P("batch")))
    both = jax.jit(jax.value_and_grad(lambda y: (run(y) ** 2).sum()))
    for found, expected in zip(both(sharded), both(y), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_transformation_needs_a_seed_and_an_eager_call_does_not(transform):
    def run(y):
        return sde.solve(lambda t, y: 0, 1, y, step_size=1).states

    with pytest.raises(ValueError, match="`seed` must be given"):
        transform(run)(xp.ones([2]))
    assert run(0.0) != run(0.0)


@xp.needs_64_bits
@pytest.mark.parametrize("options", [{"step_size": 0.5, "gradient": "reversible"}, {"rtol": 0.1}])
def test_a_float32_state_stays_so_with_64_bits_on(options):
    assert jax.jit(jax.grad(lambda r: end(r, 0, **options)))(xp.tensor(1)).dtype == "float32"


def test_a_derivative_in_a_time_is_refused():
    with pytest.raises(NotImplementedError, match="no derivative in its times"):
        jax.grad(lambda time: end(1.0, 0, time, step_size=0.5, max_steps=4))(1.0)


def test_traced_times_that_float32_cannot_step_through_are_reported():
    @jax.jit
    def solve(start):
        times = {"initial_time": start, "final_time": start + 1, "step_size": 0.01}
        return sde.solve(lambda t, y: 1, 0, 0.0, max_steps=200, seed=0, **times)

    assert float(solve(2000.0).states[0]) == pytest.approx(1, abs=1e-4)
    assert solve(1e6).status == sde.Status.BAD_TIMES


@pytest.mark.parametrize("options", [{"step_size": 0.5}, {"rtol": 0.1}])
def test_eager_solves_leave_no_compiled_code_behind(options):
    def programs_after_a_solve():
        end(1.0, 0, **options)
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert programs_after_a_solve() == programs_after_a_solve()


def test_forward_mode_over_a_backward_sweep_is_refused():
    with pytest.raises(NotImplementedError, match="Second derivatives"):
        jax.hessian(lambda rate: end(rate, 0, step_size=0.5, gradient="adjoint"))(1.0)
