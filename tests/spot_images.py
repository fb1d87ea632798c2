"""Images simulated from the model of fluorescent spots, written apart from the product's."""

import numpy as np


def compute_mean_image(spots, size=24, background=50.0, width=1.8):
    y, x = np.indices((size, size))
    intensities = (a * np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / width**2) for x0, y0, a in spots)
    return background + sum(intensities, np.zeros((size, size)))


def simulate_image(spots, seed=0, psi=30.0, **options):
    mean = compute_mean_image(spots, **options)
    return np.random.default_rng(seed).normal(mean, np.sqrt(mean + psi))


def compute_position_bound(spots, psi=30.0, background=50.0, width=1.8, size=24):
    """The Cramer-Rao standard deviations of x and y, with every parameter unknown."""

    def mean(theta):
        return compute_mean_image(theta[3:].reshape(-1, 3), size, theta[0], theta[2]).ravel()

    theta = np.array([background, psi, width, *np.ravel(spots)])
    d_mean = np.array([mean(theta + h) - mean(theta - h) for h in 1e-5 * np.eye(len(theta))]) / 2e-5
    variance, d_variance = mean(theta) + psi, d_mean + np.eye(len(theta))[:, [1]]
    information = d_mean / variance @ d_mean.T + d_variance / (2 * variance**2) @ d_variance.T
    return np.sqrt(np.diag(np.linalg.inv(information)))[3:].reshape(-1, 3)[:, :2]
