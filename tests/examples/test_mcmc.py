"""Each MCMC example, at its quick setting, draws its figure and shows what it is meant to."""

from pathlib import Path

import pytest

from examples.mcmc import (
    corrected_sgld,
    cycles,
    error_against_compute,
    fisher_scoring,
    gaussians,
    wrong_decisions,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def quickly(example):
        results = example.main(["--quick", "--figure", str(tmp_path / "figure.png")])
        assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
        return results

    return quickly


def test_cycles_find_more_modes(run):
    coverage = run(gaussians)
    assert coverage["cSGLD", 1] > 3 * coverage["SGLD", 1]


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(),
    reason="needs Debian's dataset-fashion-mnist",
)
def test_control_variates_read_less_and_err_less(run):
    table = run(error_against_compute)
    (plain_read, plain_width), (read, width) = table[0.2], table[error_against_compute.VARIATES]
    assert read < plain_read / 2
    assert abs(width - 1) < 0.15 < plain_width - 1


def test_the_forecast_holds_until_the_tails_are_heavy(run):
    misses = run(wrong_decisions)
    assert misses["normal differences"] < 0.08 < misses["heavy-tailed differences"]


def test_the_test_corrects_sgld(run):
    moments = run(corrected_sgld)
    assert moments["corrected SGLD"] == pytest.approx(moments["exact"], rel=0.2)
    assert moments["SGLD"][0] > 1.5 * moments["exact"][0]


def test_alpha_trades_mixing_for_accuracy(run):
    table = run(fisher_scoring)
    assert all(a > 2 * b for a, b in zip(table["diagonal", 0], table["diagonal", 2], strict=True))


def test_cycles_on_one_mode_mix_about_as_well(run):
    table = run(cycles)
    assert 0.5 < table["cSGHMC"][0][0] / table["SGHMC"][0][0] < 2
