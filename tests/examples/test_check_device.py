"""The scripts with which users check and time an accelerator."""

import dataclasses
import re

import keras
import numpy as np
import pytest

from examples import check_device
from tests import backends

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _undistributed():
    yield
    keras.distribution.set_distribution(None)


def test_every_method_passes():
    """On TensorFlow, other tests have those that it shares with JAX."""
    names = [] if backends.ON_JAX else ["SGFS", "austerity", "sde"]
    assert check_device.main(names) == 0


def test_a_posterior_of_another_width_fails(monkeypatch, capsys):
    monkeypatch.setattr(check_device, "SD", 1.2 * check_device.SD)
    assert check_device.main(["laplace"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.skipif(not backends.ON_JAX, reason="the benchmark runs on JAX")
def test_the_benchmark_measures_all_that_it_has_time_for(tmp_path, capsys, monkeypatch):
    from benchmarks import accelerator

    monkeypatch.setattr(accelerator, "SMALL", dataclasses.replace(accelerator.SMALL, chains=(2,)))
    x = np.random.default_rng(0).normal(size=(20, 3))
    np.savez(tmp_path / "airfoil.npz", x=x, y=x[:, :1], test_index=np.arange(4))
    assert accelerator.main([str(tmp_path / "airfoil.npz"), "--small"]) == 0
    printed = capsys.readouterr().out
    timed = re.findall(r"^(sample|by hand|ResNet-18), [^/\n]* step [^/\n]*$", printed, re.M)
    assert timed == ["sample", "by hand", *["ResNet-18"] * 5]
    assert len(re.findall(r"bare passes +at most 1.1 +\d", printed)) == 2

    report = accelerator.Report(accelerator.SMALL)
    accelerator.run_parts(report, (x, x[:, :1]), list(accelerator.PARTS.values()), seconds=0)
    assert "ResNet-18, sample" in report.skipped
    assert not report.figures
