import re

import pytest

from examples import demo

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Each chain explores")
def test_the_demo_makes_its_point_and_draws(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "MEMBERS", 2)
    demo.main(["--effort", "0.25", "--figure", str(tmp_path / "demo.png")])
    printed = capsys.readouterr().out
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", printed))) > 95
    network, _, posterior = map(float, re.findall(r"sure of ([\d.]+)%", printed))
    assert posterior < network / 2
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
