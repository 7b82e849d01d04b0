"""The package as a whole: importing it, saving its objects, and its documentation."""

import re

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems, processes


@pytest.mark.slow
def test_every_object_loads_in_a_new_process_in_safe_mode(tmp_path):
    priors, likelihoods, optimizers = bdl.priors, bdl.likelihoods, bdl.optimizers
    cyclical = bdl.schedules.Cyclical(0.01, steps_per_cycle=5, exploration=0.3)
    by_pattern = {"kernel": priors.Laplace(2), "bias": None, ".*": priors.StudentT(df=4)}
    cases = [
        (optimizers.SGLD(0.01, num_data=4, temperature=0.5), likelihoods.Categorical()),
        (optimizers.SGHMC(cyclical, num_data=4, prior=by_pattern), likelihoods.Normal()),
        (optimizers.PSGLD(bdl.schedules.Polynomial(0.01), num_data=4), likelihoods.Laplace()),
        (optimizers.SGLD(0.01, num_data=4, prior=priors.Normal(3)), likelihoods.Bernoulli()),
        (optimizers.SGLD(0.01, num_data=4, prior=None), likelihoods.Poisson()),
    ]
    for index, (optimizer, loss) in enumerate(cases):
        model = keras.Sequential([problems.dense(1), bdl.layers.LearnedScale(0.3)])
        model.compile(optimizer, loss, metrics=loss.metrics())
        x, y = np.eye(4), np.ones((4, 2 if index > 2 else 1))
        model.train_on_batch(x, y)
        model.save(tmp_path / f"{index}.keras")
        model.train_on_batch(x, y)
        np.savez(tmp_path / f"{index}.npz", x=x, y=y, outputs=model(x))
    result = processes.run_python(RELOAD, tmp_path)
    assert result.stdout.split() == ["same"] * len(cases), result.stderr


RELOAD = """
import pathlib, sys
import keras, numpy as np, tfp_bdl
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    model, case = keras.saving.load_model(path, safe_mode=True), np.load(path.with_suffix(".npz"))
    model.train_on_batch(case["x"], case["y"])
    np.testing.assert_array_equal(model(case["x"]), case["outputs"])
    print("same")
"""


@pytest.mark.slow
def test_another_backend_gets_a_clear_error():
    code = "import keras; keras.backend.backend = lambda: 'torch'; import tfp_bdl"
    assert "KERAS_BACKEND=tensorflow" in problems.run_python(code).stderr


@pytest.mark.slow
def test_the_readmes_first_example_needs_no_optional_package():
    readme = (problems.ROOT / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL).group(1)
    hide = "import sys; sys.modules.update(matplotlib=None, sklearn=None, pandas=None)\n"
    result = problems.run_python(hide + example)
    assert result.returncode == 0, result.stderr
    assert "'nll'" in result.stdout
