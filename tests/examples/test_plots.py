import pytest

from examples import plots

pytestmark = pytest.mark.slow


def test_the_gallery_is_drawn(tmp_path, capsys):
    plots.main(["--steps-per-cycle", "50", "--figure", str(tmp_path / "plots.png")])
    assert "kinetic_temperature" in capsys.readouterr().out
    assert (tmp_path / "plots.png").read_bytes().startswith(b"\x89PNG")
