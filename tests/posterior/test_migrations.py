"""What earlier releases stored is upgraded in memory, by pure functions."""

import numpy as np
import pytest

from tfp_bdl._store import migrations

FORMAT_1_CHAIN = {"id": "a", "run": None, "num_draws": 1, "variables": [], "model": None}


def test_only_format_1_may_lack_checksums():
    assert [migrations.has_checksums({"version": n}) for n in (1, 2)] == [False, True]


def test_a_chain_gets_the_documented_defaults_and_keeps_what_it_has():
    old = FORMAT_1_CHAIN | {"dropout": "all"}
    new = migrations.upgrade_chain(old)
    assert old == FORMAT_1_CHAIN | {"dropout": "all"}
    assert new.items() >= old.items()
    assert (new["state"], new["settings"], new["units"], new["priors"]) == ([], {}, {}, None)
    assert migrations.upgrade_chain(FORMAT_1_CHAIN)["dropout"] is False
    assert migrations.upgrade_chain(new) == new


def test_a_draw_gets_a_weight_and_a_key():
    assert migrations.upgrade_draw({"step": 7}) == {"step": 7, "weight": 1.0, "key": None}
    assert migrations.upgrade_draw({"weight": 2.0, "key": [1, 2]}) == {"weight": 2.0, "key": [1, 2]}


@pytest.mark.parametrize(
    ("recorded", "key", "expected"),
    [
        ({}, None, True),
        ({}, [1, 2], False),
        ({"markov": False}, None, False),
        ({"markov": True}, [1, 2], True),
    ],
)
def test_where_a_store_does_not_say_draws_with_a_key_are_independent(recorded, key, expected):
    description = migrations.upgrade_chain(FORMAT_1_CHAIN | recorded)
    assert migrations.is_markov(description, {"key": key}) is expected


def test_an_old_call_of_sample_is_keyed_by_chain_and_gets_the_plan_that_its_pilots_chose():
    sampler = [24, 60, 1, 0.6, 1 / 6, 0.2, 0.3, 0.98, False]
    old = {"temperature": 1.0, "sampler": [sampler, [50, 60]], "data": "hash", "epochs": 30}
    old |= {"batch_size": 12, "prior": ["normal"], "model": [[None, None, "weights"]]}
    start = {"call": old, "chosen": {"seed": 7, "temperature": 0.1}}
    upgraded = migrations.upgrade_sample_start(start, ["dense"], is_weighted=False)
    assert upgraded["call"] == {
        "prior": {"chain 0": "normal"},
        "model": {"chain 0": "dense"},
        "given weights": {"chain 0": "weights"},
        "data's hash": "hash",
    }
    plan = upgraded["chosen"]["plan"]
    assert (plan["temperature"], plan["steps_per_epoch"], plan["draw_steps"]) == (0.1, 2, [50, 60])
    assert plan["sampler"]["tolerance"] == pytest.approx(10 / 6)


def backup_of_version_01():
    """Of a model with one variable, and with a callback that has one array."""
    values = [np.full(3, 9.0), np.array(80), np.array(1.0), np.array(7)]
    values += [np.full(3, slot) for slot in (1.0, 2.0, 3.0)] + [np.array(5.0), np.array(0.1)]
    run = {"num_data": 10, "steps": 100, "cycles": 1, "excess_loss": 0.2}
    run["shapes"] = [list(value.shape) for value in values]
    return {"run": run, "callbacks": [["state", [9]]]}, [*values, np.full(2, 8.0)]


def test_a_backup_of_the_old_sampler_gets_a_roughness_for_each_weight_once():
    header, arrays = migrations.upgrade_backup(*backup_of_version_01(), count=1)
    assert header["run"]["shapes"] == [[3], [], [], [], [3], [3], [3], [3]]
    assert [array[0] for array in arrays[4:7]] == [1, 2, 3]
    # The allowance is 2 (1 - momentum^2) tolerance / N, and the step size is half of 0.1.
    assert arrays[7] == pytest.approx(np.full(3, 2 * (1 - 0.98**2) * 0.05 / 10 / 0.05))
    [[_, [position]]] = header["callbacks"]
    assert arrays[position].tolist() == [8, 8]
    assert migrations.upgrade_backup(header, arrays, count=1) == (header, arrays)


def test_the_backup_of_another_model_is_left_to_be_refused():
    header, arrays = backup_of_version_01()
    assert migrations.upgrade_backup(header, arrays, count=2) == (header, arrays)
