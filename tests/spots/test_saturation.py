"""Saturated pixels are censored, in the model, the finder and the command."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from spot_images import compute_mean_image

import likewise as lw
from likewise.cli.app import main
from likewise.numerics.differences import approximate_jacobian


def draw_counts(brightness, seed=0):
    rng = np.random.default_rng(seed)
    mean = compute_mean_image([(7.3, 8.4, brightness)], 16, background=30)
    return np.round(rng.poisson(mean) + rng.normal(0, 3, mean.shape))


def clip_to_bytes(counts):
    return np.minimum(counts, 255).astype("uint8")


def test_the_censored_likelihood_and_its_derivatives():
    image = clip_to_bytes(draw_counts(600))
    fit = lw.models.spot_model(image, 1).fit()
    background, psi, width, *spot = fit.params
    mean = compute_mean_image([spot], 16, background, width)
    normal = stats.norm(mean, np.sqrt(mean + psi))
    expected = np.where(image == 255, normal.logsf(254.5), normal.logpdf(image)).sum()
    assert fit.loglik == pytest.approx(expected)
    likelihood, x = fit.likelihood, fit.x + 0.1 * np.cos(np.arange(6))
    _, gradient, curvature = likelihood.evaluate(x)
    assert_allclose(
        gradient, approximate_jacobian(likelihood.compute_value, x), rtol=1e-5, atol=1e-5
    )
    hessian = approximate_jacobian(lambda point: likelihood.evaluate(point).gradient, x)
    assert_allclose(curvature, -hessian, rtol=1e-5, atol=1e-4)
    assert fit.simulate(2, seed=0).max(axis=None) == 254.5


@pytest.mark.parametrize("brightness", [600, 5000])
def test_the_brightness_of_a_saturated_spot_is_unbiased(brightness):
    movie = [clip_to_bytes(draw_counts(brightness, seed)) for seed in range(12)]
    table = lw.models.find_spots(movie, criterion="bic").table
    assert len(table) == 12
    z = np.log(table.brightness / brightness) * table.brightness / table.brightness_se
    assert abs(z.mean()) < 3 / np.sqrt(12)
    assert z.std() < 1.6


def test_the_saturation_level_of_masked_scaled_and_twelve_bit_images(tmp_path):
    def find_brightness(image, **options):
        return lw.models.find_spots(image, count=1, **options).table.brightness.item()

    counts = draw_counts(600)
    image = clip_to_bytes(counts)
    expected = find_brightness(image)
    assert find_brightness(np.ma.masked_array(image, False)) == pytest.approx(expected)
    assert find_brightness(image * 1.0, saturation=254.5) == pytest.approx(expected)
    readings = np.minimum(16 * counts + 23, 4095).astype("uint16")
    assert find_brightness(readings, gain=16, offset=23) == pytest.approx(expected, rel=2e-3)
    assert find_brightness(image, saturation=np.inf) < 0.7 * expected
    fit = lw.models.find_spots(readings, count=1, gain=16, offset=23).fits[0]
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw").likelihood.compute_value(fit.x) == pytest.approx(fit.loglik)
    for saturation in (np.nan, "high", -5):
        with pytest.raises(lw.LikewiseError, match="saturation"):
            find_brightness(image, saturation=saturation)


@pytest.mark.parametrize(("dtype", "flags"), [("uint8", []), (float, ["--saturation", "255"])])
def test_the_command_censors(tmp_path, monkeypatch, capsys, dtype, flags):
    path = tmp_path / "cell.npy"
    np.save(path, clip_to_bytes(draw_counts(600)).astype(dtype))
    monkeypatch.setattr(sys, "argv", ["likewise", "spots", str(path), "--json", *flags])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert not exit_info.value.code
    (spot,) = json.loads(capsys.readouterr().out)["spots"]
    assert spot["brightness_lower"] < 600 < spot["brightness_upper"] < 750
