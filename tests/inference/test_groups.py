"""Chains as an axis. A CPU is made to pass for an accelerator, so that chains are vectorised."""

import re
import threading

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import only_jax
from tfp_bdl._backend import Team, chain_axis, compiling, devices
from tfp_bdl._chain import GroupShape, Loop
from tfp_bdl._inference import grouped
from tfp_bdl._inference.chain import RunningChain
from tfp_bdl._inference.data import read
from tfp_bdl._inference.recipe import Planner

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

X, Y = problems.classification(50)
OPTIONS = {"chains": 4, "epochs": 20, "batch_size": 16, "seed": 3, "verbose": 0, "temperature": 1}
OPTIONS |= {"likelihood": bdl.likelihoods.Categorical()}


def linear():
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, use_bias=False)])


def with_state():
    frozen = layers.Dense(4, kernel_initializer="identity", trainable=False)
    return keras.Sequential([keras.Input((4,)), frozen, layers.Dropout(0.1), linear()])


def sample(model=linear, x=X, y=Y, **options):
    return bdl.sample(model, x, y, **OPTIONS | options)


def assert_same(found, expected):
    assert found.steps == expected.steps
    np.testing.assert_allclose(*map(methods.all_weights, (found, expected)), atol=2e-4)
    ours, theirs = ([d.record.kinetic[0][1] for d in each._draws] for each in (found, expected))
    np.testing.assert_allclose(ours, theirs, rtol=1e-2)


class Machine:
    """Sets what the devices seem to be, and notes the loop and the steps of each call."""

    def __init__(self, monkeypatch):
        self.calls, self._patch, advance = [], monkeypatch, Loop.advance

        def noted(loop, state, chunk, steps, *rest, **options):
            result = advance(loop, state, chunk, steps, *rest, **options)
            self.calls.append((loop, len(steps)))
            return result

        monkeypatch.setattr(Loop, "advance", noted)

    def have(self, count=1, *, accelerators=True, free_bytes=2**30):
        self._patch.setattr(compiling, "has_accelerator", lambda: accelerators)
        self._patch.setattr(devices, "free_bytes", lambda: free_bytes if accelerators else None)
        self._patch.setattr(chain_axis, "count_devices", lambda: count)

    @property
    def shapes(self):
        return list(dict.fromkeys(loop.shape for loop, _ in self.calls))

    @property
    def steps(self):
        return sum(steps for _, steps in self.calls)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def one_at_a_time(model=linear, **options):
    with pytest.MonkeyPatch.context() as patch:
        (machine := Machine(patch)).have(accelerators=False)
        posterior = sample(model, **options)
    assert machine.shapes == [GroupShape()]
    return posterior


@pytest.fixture(scope="module")
def in_turn():
    return one_at_a_time()


def test_vectorised_chains_take_the_same_draws_with_one_transfer_for_each(machine, monkeypatch):
    def to_host(arrays):
        if any(loop.shape.size > 1 for loop, _ in machine.calls[:1]) and machine.steps:
            transfers.append(arrays)
            threads.add(threading.current_thread())
        return real_to_host(arrays)

    def advance(*arguments, **options):
        stepping.add(threading.current_thread())
        return real_advance(*arguments, **options)

    expected = one_at_a_time(with_state)
    machine.calls.clear()
    machine.have()
    transfers, threads, stepping = [], set(), set()
    real_to_host, real_advance = devices.to_host, Loop.advance
    monkeypatch.setattr(devices, "to_host", to_host)
    monkeypatch.setattr(Loop, "advance", advance)
    assert_same(sample(with_state), expected)
    assert (machine.shapes, machine.steps) == ([GroupShape(1, 4, True)], 60)
    draws = len(expected) // 4
    assert 1 <= len(transfers) <= draws
    assert not threads & stepping
    # The optimised weights go with the first draw. A vector has no frozen weight, and no momenta.
    vectors = [part for each in keras.tree.flatten(transfers) if np.ndim(part := each) == 2]
    assert [tuple(each.shape) for each in vectors] == [(4, 12 + 3)] * (draws + 1)


def test_memory_sets_the_size_of_a_group_and_running_out_halves_it(in_turn, machine, monkeypatch):
    def warm_up(loop, *arguments):
        tried.append(loop.shape.size)
        if loop.shape.size > 3:
            raise MemoryError
        real_warm_up(loop, *arguments)

    tried, real_warm_up = [], grouped.warm_up
    monkeypatch.setattr(grouped, "warm_up", warm_up)
    monkeypatch.setattr(devices, "is_out_of_memory", lambda error: isinstance(error, MemoryError))
    machine.have(free_bytes=30_000)  # For seven chains.
    assert_same(sample(chains=11)[: len(in_turn)], in_turn)
    assert (tried, machine.steps) == ([6, 3], 4 * 60)


def test_a_chain_that_diverges_does_not_cost_its_group(in_turn, machine):
    def not_finite():
        model = linear()
        model.set_weights([np.nan * model.get_weights()[0]])
        return model

    machine.have()
    makers = [linear] * 3 + [not_finite]
    prior = bdl.priors.deserialize(in_turn._draws[0].chain.priors[0][1])
    with pytest.warns(bdl.BayesWarning, match="Chain 3 diverged"):
        found = sample(lambda: makers.pop(0)(), prior=prior)
    assert_same(found, in_turn[: len(found)])
    assert (len(set(found.chains)), machine.steps) == (3, 60)


def test_a_kill_between_a_groups_checkpoints_resumes_to_the_same_draws(
    in_turn, machine, monkeypatch, tmp_path
):
    def save_and_die(chain, state):
        save(chain, state)
        saved.append(chain.step)
        if len(saved) == 4 * 3 + 2:
            raise MemoryError

    machine.have()
    save, saved = RunningChain.save, []
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(RunningChain, "save", save_and_die)
        patch.setattr("tfp_bdl._inference.chain._SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr("tfp_bdl._inference.writing._SHARE_OF_DEVICE", 0)  # No draw may wait.
        sample(directory=tmp_path)
    machine.calls.clear()
    assert_same(sample(directory=tmp_path), in_turn)
    assert saved[-3] < saved[-1] < 60
    assert machine.steps == 60 - saved[-3]


def test_the_pilots_run_as_one_group_and_choose_as_they_do_in_turn(machine):
    def network():
        return keras.Sequential([keras.Input((4,)), layers.Dense(16), layers.Dense(3)])

    x, y = problems.classification(200)
    options = {"chains": 2, "epochs": 70, "temperature": "auto"}
    options |= {"validation_data": (x[50:], y[50:])}
    expected = one_at_a_time(network, **options)
    machine.calls.clear()
    machine.have()
    found = sample(network, **options)
    assert machine.shapes == [GroupShape(1, 4, False), GroupShape(1, 2, True)]
    assert found.settings["temperature"] == expected.settings["temperature"] < 1


def test_data_that_does_not_fit_is_streamed_to_the_same_draws(in_turn, machine):
    machine.have(chain_axis.count_devices(), free_bytes=1000)
    assert_same(sample(), in_turn)
    assert machine.shapes == [GroupShape(chain_axis.count_devices())]


@only_jax
def test_the_program_over_devices_stays_on_them_and_does_not_grow(in_turn, machine, monkeypatch):
    def compile_and_keep(axis, function, own, shared, **options):
        compiled = real_compile(axis, function, own, shared, **options)
        programs.append(compiled.lower(own, shared).compile().as_text())
        return compiled

    programs, real_compile = [], chain_axis.ChainAxis.compile
    monkeypatch.setattr(chain_axis.ChainAxis, "compile", compile_and_keep)
    machine.have(2)
    for chains in 5, 24:
        assert_same(sample(chains=chains)[: len(in_turn)], in_turn)
    assert machine.shapes == [GroupShape(2, 3, True), GroupShape(2, 12, True)]
    leaving = r"all-reduce|all-gather|all-to-all|collective-|reduce-scatter|callback|[a-z]+feed"
    for text in programs:
        assert not re.search(leaving, re.sub(r"metadata=\{.*|^\d+ .*", "", text, flags=re.M))
        assert " conditional(" in text  # The rule's stages are still branches.
    few, many = (len(re.findall(r" = ", text)) for text in programs)
    assert many <= 1.05 * few


@pytest.mark.parametrize(
    ("accelerators", "processes", "width", "expected"),
    [(0, 1, 8, 4), (0, 3, 8, 6), (1, 1, 8, 16), (1, 1, 2000, 4), (8, 1, 2000, 8), (8, 8, 8, 32)],
)
def test_the_default_number_of_chains_fills_the_machine(
    accelerators, processes, width, expected, machine
):
    machine.have(max(accelerators, 1), accelerators=bool(accelerators))
    hidden = [layers.Dense(width, kernel_initializer="ones") for _ in range(2)]
    model, team = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)]), Team()
    team.count = processes
    planner = Planner([model], read(X, Y, None, None), OPTIONS["likelihood"])
    recipe = planner.choose(epochs=None, batch_size=None, temperature=1)
    assert planner.count_chains(recipe, team) == expected


def test_a_directory_keeps_its_number_of_chains_on_another_machine(in_turn, machine, tmp_path):
    machine.have()
    found = sample(chains=None, directory=tmp_path)
    assert (len(set(found.chains)), machine.steps) == (16, 60)
    assert_same(found[: len(in_turn)], in_turn)
    machine.have(accelerators=False)
    assert sample(chains=None, directory=tmp_path).chains == found.chains
