"""Counts, false spots, position errors and coverage on simulated images.

Run with `python -m benchmarks.validation.microscopy [name ...]`.
"""

import sys

import numpy as np

import likewise as lw
from benchmarks.harness import ROOT

sys.path.append(str(ROOT / "tests"))
from spot_images import compute_mean_image, compute_position_bound, simulate_image

SEPARATE = np.array([(6.3, 6.8, 200), (17.5, 9.2, 300), (10.9, 17.4, 150)])
OVERLAPPING = np.array([(10.5, 11.0, 300), (12.1, 11.9, 300)])


def spots(label, truth, images):
    found = [lw.models.find_spots(simulate_image(truth, seed), seed=seed) for seed in range(images)]
    right = [each for each in found if len(each.table) == len(truth)]
    errors = np.array([each.table[["x", "y"]].to_numpy() - truth[:, :2] for each in right])
    ratio = np.sqrt(np.mean((errors / compute_position_bound(truth)) ** 2))
    ends = np.array([each.confint()[["lower", "upper"]] for each in right[: images // 3]])
    covered = (ends[..., 0] < truth.ravel()) & (truth.ravel() < ends[..., 1])
    print(
        f"{label}: count right in {len(right)} of {images}; position error {ratio:.3f} of the "
        f"bound; {covered.mean():.3f} of {covered.size} r* intervals cover"
    )


def blank(label, draw, images, alpha):
    found = (lw.models.find_spots(draw(seed), alpha=alpha, seed=seed) for seed in range(images))
    false = sum(len(each.table) > 0 for each in found)
    print(f"{label}, alpha = {alpha}: false spots in {false} of {images}")


def bright():
    spots("Three separate spots", SEPARATE, 300)
    spots("Two spots one width apart", OVERLAPPING, 300)


def small():
    for alpha in (0.01, 0.05):
        blank("Blank 24 x 24", lambda seed: simulate_image([], seed), 200, alpha)


def photons():
    mean = compute_mean_image([], background=10)
    blank("Blank, Poisson(10)", lambda seed: np.random.default_rng(seed).poisson(mean), 600, 0.05)


def uneven():
    v, u = np.indices((24, 24)) / 11.5 - 1
    slope = 120 + 40 * u - 25 * v - 30 * (u**2 + v**2)
    blank("Blank, uneven", lambda seed: simulate_image([], seed, background=slope), 100, 0.05)


def large():
    blank("Blank 128 x 128", lambda seed: simulate_image([], seed, size=128), 40, 0.05)


if __name__ == "__main__":
    for study in (bright, small, photons, uneven, large):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
