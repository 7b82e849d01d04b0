import pytest

from examples import toy_starts

pytestmark = pytest.mark.slow


def test_the_example_learns_and_draws(tmp_path, capsys):
    figure = tmp_path / "toy.png"
    toy_starts.main(
        ["--epochs", "60", "--depth", "1", "--starts", "I-BLM", "--figure", str(figure)]
    )
    before, after = map(float, capsys.readouterr().out.splitlines()[1].split()[1:])
    assert after < 0.9 * before
    assert figure.read_bytes().startswith(b"\x89PNG")
