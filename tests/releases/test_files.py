"""What users stored with a release opens, predicts the same, and trains on to the same weights."""

import pickle
import shutil
import warnings
import zipfile

import h5py
import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, problems
from tests.releases import cases

# The cases are too short for their settings, and say so.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")]

# Keras cannot read the configs of a later Keras, and the release asked for 3.16.
reads_configs = pytest.mark.skipif(problems.IS_OLD_KERAS, reason="written by Keras 3.16")


def stored(*patterns):
    paths = sorted(path for pattern in patterns for path in cases.HERE.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parents[1].name}-{p.stem}")


def assert_as_recorded(found, path):
    """To the rounding by which processors differ."""
    with np.load(path) as recorded:
        assert set(found) == set(recorded)
        for name, values in found.items():
            np.testing.assert_allclose(values, recorded[name], 2e-4, 2e-6, err_msg=name)


def assert_ends_as_recorded(posterior, path):
    """Version 0.2 gave a draw BatchNorm's moving averages, where it now has its own statistics."""
    found, variables = cases.describe(posterior), posterior._draws[0].chain.function.model.weights
    is_statistic = cases.flat([np.full(v.shape, "moving_" in v.name) for v in variables]) > 0
    if not is_statistic.any():
        return assert_as_recorded(found, path)
    with np.load(path) as recorded:
        np.testing.assert_allclose(found["records"], recorded["records"], 2e-4)
        ours, theirs = (each["weights"].reshape(len(posterior), -1) for each in (found, recorded))
        np.testing.assert_allclose(ours[:, ~is_statistic], theirs[:, ~is_statistic], 2e-4, 2e-6)


def is_migrated(path):
    """These cases of `AutoSGHMC` have a stage of optimising ahead, which follows today's rule."""
    return path.stem == "AutoSGHMC"


def assert_keeps_its_state(model, path):
    """tests/optimizers/test_automatic.py checks that the migrated sampler is exact."""
    with h5py.File(zipfile.ZipFile(path).open("model.weights.h5")) as file:
        saved = [file[f"optimizer/vars/{i}"][()] for i in range(len(file["optimizer/vars"]))]
    kept = [v.numpy() for v in model.optimizer.variables]
    if path.parents[1].name == "0.1":  # Two scalars for each variable have become the roughness.
        kept = [v.numpy() for v in model.optimizer.variables if "roughness" not in v.name]
        saved = saved[: -2 * len(model.trainable_weights)]
    np.testing.assert_equal(kept, saved)
    found, recorded = cases.carry_on(model), np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(found["predictions"], recorded["predictions"], 2e-4, 2e-6)
    assert found["optimizer"][0] == 24
    assert np.isfinite(found["weights"]).all()


def test_every_optimizer_and_layer_has_a_case_for_the_next_release():
    for module, kind in ((bdl.optimizers, keras.Optimizer), (bdl.layers, keras.Layer)):
        values = [getattr(module, name) for name in module.__all__]
        classes = {value.__name__ for value in values if kind in getattr(value, "__mro__", ())}
        assert classes - {"Sampler"}
        assert classes - {"Sampler"} <= set(cases.SAVED_MODELS)


@reads_configs
@stored("models/*.keras")
def test_a_saved_model_predicts_and_trains_on(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Keras only warns of an optimizer's misfit.
        model = keras.saving.load_model(path)
    if backends.ON_JAX:  # Its batches come in another order; tests/backend/test_across.py has one.
        found, recorded = cases.carry_on(model), np.load(path.with_suffix(".npz"))
        assert found["optimizer"][0] == recorded["optimizer"][0] == 24
        if not path.stem.startswith("MeanField"):
            np.testing.assert_allclose(found["predictions"], recorded["predictions"], 2e-4, 2e-6)
    elif is_migrated(path):
        assert_keeps_its_state(model, path)
    else:
        assert_as_recorded(cases.carry_on(model), path.with_suffix(".npz"))


@reads_configs
@stored("draws/*/")
def test_keys_name_the_same_draws_also_once_saved_again(path, tmp_path):
    posterior = bdl.Posterior.load(path)
    posterior.save(tmp_path)
    for each in (posterior, bdl.Posterior.load(tmp_path)):
        assert_as_recorded(cases.describe(each), path.with_suffix(".npz"))
        assert any(
            "independent" in note for note in bdl.diagnostics.summary(each, cases.X).unchecked
        )


@reads_configs
@stored("runs/*/", "sample/*/")
def test_the_store_of_a_killed_run_opens(path):
    assert_as_recorded(cases.describe(bdl.Posterior.load(path / "samples")), path / "killed.npz")


@backends.only_tensorflow
@stored("runs/*/")
def test_a_killed_run_carries_on_as_if_left_alone(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "run")
    # With another seed, all that the run needs must come from the backup.
    resumed = cases.run_script(path.name, folder, seed=1)
    if is_migrated(path):
        assert_as_recorded(cases.describe(resumed[:2]), path / "killed.npz")
        with np.load(path / "ended.npz") as recorded:
            assert [resumed.steps, resumed.cycles] == recorded["records"][:2].tolist()
        assert np.isfinite(cases.describe(resumed)["weights"]).all()
    else:
        assert_ends_as_recorded(resumed, path / "ended.npz")


@backends.only_tensorflow
@stored("swag/*/")
def test_a_killed_run_keeps_the_moments_of_swag(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "run")
    assert_as_recorded(cases.describe(cases.swag_script(folder, seed=1)), path / "ended.npz")


@backends.only_tensorflow
@stored("sample/*/")
def test_a_killed_sample_carries_on_with_what_it_chose(path, tmp_path):
    folder = shutil.copytree(path / "samples", tmp_path / "run")
    resumed = cases.sample_script(path.name, folder, seed=None)
    assert_ends_as_recorded(resumed, path / "ended.npz")


@reads_configs
@stored("served/*.keras")
def test_a_served_model_gives_the_same_answers(path):
    assert_as_recorded(cases.serve(keras.saving.load_model(path)), path.with_suffix(".npz"))


@reads_configs
@stored("calibrated/*/")
def test_a_saved_calibration_makes_the_same_decisions(path):
    assert_as_recorded(cases.decide(getattr(bdl, path.name).load(path)), path.with_suffix(".npz"))


@stored("estimators/*.pickle")
def test_a_pickled_estimator_predicts_the_same_also_once_pickled_again(path):
    pytest.importorskip("sklearn")
    estimator = pickle.loads(path.read_bytes())
    for each in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert_as_recorded(cases.estimate(each), path.with_suffix(".npz"))


@reads_configs
@stored("settings/*.pickle")
def test_a_pickled_estimator_keeps_any_likelihood_or_prior(path):
    pytest.importorskip("sklearn")
    found = cases.settings_of(pickle.loads(path.read_bytes()))
    with np.load(path.with_suffix(".npz")) as recorded:
        assert list(found["likelihoods"]) == list(recorded["likelihoods"])
        np.testing.assert_allclose(found["densities"], recorded["densities"], 1e-5)


@backends.only_tensorflow
@stored("models/AutoSGHMC.keras")
def test_the_weights_file_of_an_older_sampler_is_migrated(path, tmp_path):
    model = cases.SAVED_MODELS["AutoSGHMC"]()
    model.optimizer.build(model.trainable_weights)
    model.load_weights(zipfile.ZipFile(path).extract("model.weights.h5", tmp_path))
    assert_keeps_its_state(model, path)
