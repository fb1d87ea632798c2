"""The likelihood ratio for a Gaussian field against none, maximised over a grid.

One eigendecomposition per kernel shape serves every nugget ratio and every response, so a
bootstrap of this statistic costs about as much as a few fits.
"""

import numpy as np

from likewise.likelihoods.gaussian_process.likelihood import GaussianData
from likewise.numerics.arrays import Array

#: The field's variance over the nugget's. The last is a field with practically no nugget.
_VARIANCE_RATIOS = np.append(np.geomspace(1e-3, 30, 22), [300, 1e6])


def compute_grid_ratios(data: GaussianData, offset: Array | float, responses: Array) -> Array:
    """Return the statistic of each of `responses` (n, rows), profiling coefficients and scale."""
    covariance = data.covariance
    weights = np.sqrt(covariance.noise.mean() / covariance.noise)
    design = np.linalg.qr(data.columns[:-1].T * weights[:, None]).Q
    residuals = ((responses - offset) * weights).T
    residuals = residuals - design @ (design.T @ residuals)
    residuals /= np.linalg.norm(residuals, axis=0)
    df = covariance.size - data.reml * design.shape[1]

    # Fewer shapes lose a little power, but the level is exact for any grid.
    shapes = np.array(covariance.kernel.starts())
    if covariance.size <= 500:
        extended = np.vstack([2 * shapes[0] - shapes[1], shapes])
        shapes = np.vstack([extended, (extended[1:] + extended[:-1]) / 2])
    ratios = np.zeros(len(responses))
    for shape in shapes:
        x = np.clip(
            np.r_[1.0, shape, 0.0], covariance.parameters.lower, covariance.parameters.upper
        )
        correlation = covariance.build_matrices(x, 1)[0] / covariance.field.power(x[0])[0]
        eigenvalues, eigenvectors = np.linalg.eigh(correlation * np.outer(weights, weights))
        rotated_design, rotated = eigenvectors.T @ design, eigenvectors.T @ residuals
        squares = rotated**2
        for variance_ratio in _VARIANCE_RATIOS:
            precisions = 1 / (1 + variance_ratio * np.maximum(eigenvalues, 0))
            weighted = rotated_design.T * precisions
            gram, products = weighted @ rotated_design, weighted @ rotated
            explained = (products * np.linalg.solve(gram, products)).sum(axis=0)
            log_determinant = data.reml * np.linalg.slogdet(gram)[1] - np.log(precisions).sum()
            deviance = df * np.log(precisions @ squares - explained) + log_determinant
            ratios = np.fmax(ratios, -deviance)
    return ratios
