"""Each SDE-BNN example, at its quick setting, draws its figure and shows what it is meant to."""

import pytest

from examples.sde import gap, images, latent, two_modes

pytestmark = pytest.mark.slow


def run(example, folder):
    results = example.main(["--quick", "--figure", str(folder / "figure.png")])
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    return results


def test_uncertainty_widens_in_the_gap(tmp_path):
    at_data, in_gap = run(gap, tmp_path)
    assert in_gap > 2.5 * at_data


def test_the_posterior_has_two_modes(tmp_path):
    (below, between, above), _ = run(two_modes, tmp_path)
    assert between < min(below, above)  # The prior has half its mass in between.


def test_the_classifier_learns(tmp_path):
    assert run(images, tmp_path)["accuracy"] > 0.7


def test_the_latent_sde_finds_its_equation_and_covers_new_series(tmp_path):
    coverage, errors = run(latent, tmp_path)
    assert 0.85 < coverage < 0.95
    assert errors["drift"] < 0.45 and errors["diffusion"] < 0.1  # They start at 0.53 and 0.22.
