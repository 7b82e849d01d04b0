"""The script with which users check an accelerator."""

import keras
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
