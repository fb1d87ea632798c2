"""Proposal distributions for the next generation of parameters."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, poch

from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.priors import sample_by_rejection
from likewise.numerics.arrays import Array

#: The weight, scale and df of a defensive Student-t component, which stabilises the weights.
_DEFENSIVE_WEIGHT, _DEFENSIVE_SCALE, _DEFENSIVE_DF = 0.2, 1.5, 3
_BANDWIDTHS = 0.6 ** np.arange(12)


class Proposal:
    """The prior itself."""

    def __init__(self, prior: Prior) -> None:
        self.prior = prior

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        return self.prior.draw(n, rng)

    def compute_weights(self, points: Array) -> Array:
        """Return importance weights that sum to 1."""
        return np.full(len(points), 1 / len(points))


class KernelProposal(Proposal):
    """Normal kernels around weighted particles, in the prior's unconstrained coordinates."""

    def __init__(self, prior: Prior, particles: Array, weights: Array) -> None:
        self.prior, self.particle_weights = prior, weights
        unconstrained, size = prior.unconstrain(particles)[0], particles.shape[1]
        self.centre = weights @ unconstrained
        covariance = ((unconstrained - self.centre).T * weights) @ (unconstrained - self.centre)
        floor = 1e-3 * (weights @ weights) * unconstrained.var(axis=0) + 1e-300
        self.root = np.linalg.cholesky(covariance + np.diag(floor))
        self.particles = self._whiten(unconstrained)
        # A proposal no wider than the posterior would leave its tails to a few heavy weights.
        self.bandwidth = min(4 * self._select_bandwidth(), 1.2 / size**0.25)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        def perturb(size: int) -> Array:
            parents = self.particles[
                rng.choice(len(self.particle_weights), size, p=self.particle_weights)
            ]
            noise = rng.standard_normal(parents.shape)
            defensive = (
                _DEFENSIVE_SCALE
                * noise
                / np.sqrt(rng.chisquare(_DEFENSIVE_DF, (size, 1)) / _DEFENSIVE_DF)
            )
            whitened = np.where(
                rng.random((size, 1)) < _DEFENSIVE_WEIGHT,
                defensive,
                parents + self.bandwidth * noise,
            )
            return self.prior.constrain(self.centre + whitened @ self.root.T)

        def is_supported(points: Array) -> Array:
            is_on_boundary = self.prior.unconstrain(points)[1] > 600
            return np.isfinite(self.prior.log_density(points)) & ~is_on_boundary

        return sample_by_rejection(perturb, is_supported, n)

    def compute_weights(self, points: Array) -> Array:
        unconstrained, log_jacobian = self.prior.unconstrain(points)
        chunks = np.array_split(self._whiten(unconstrained), 1 + len(points) // 200)
        density = np.concatenate(
            [
                self._compute_density(w, self._compute_squared_distances(w), self.bandwidth)
                for w in chunks
            ]
        )
        log_weights = self.prior.log_density(points) - np.log(density) - log_jacobian
        return np.exp(log_weights - logsumexp(log_weights))

    def _select_bandwidth(self) -> float:
        """Select by leave-one-out likelihood, so that separate modes get narrow kernels."""
        indices = np.searchsorted(np.cumsum(self.particle_weights), np.arange(0.5, 100) / 100)
        subsample = self.particles[indices]
        squared_distances = self._compute_squared_distances(subsample)
        squared_distances[np.arange(len(subsample)), squared_distances.argmin(axis=1)] = np.inf
        logliks = [
            np.log(self._compute_density(subsample, squared_distances, bandwidth)).sum()
            for bandwidth in _BANDWIDTHS
        ]
        return float(_BANDWIDTHS[np.argmax(logliks)])

    def _compute_squared_distances(self, whitened: Array) -> Array:
        return cdist(whitened, self.particles, "sqeuclidean")

    def _compute_density(
        self, whitened: Array, squared_distances: Array, bandwidth: float
    ) -> Array:
        """Return the proposal density at `whitened`, multiplied by (2 pi)^(dim / 2)."""
        half_dim = whitened.shape[1] / 2
        kernels = (
            np.exp(np.maximum(squared_distances / (-2 * bandwidth**2), -300))
            @ self.particle_weights
        )
        defensive = (1 + (whitened**2).sum(axis=1) / (_DEFENSIVE_DF * _DEFENSIVE_SCALE**2)) ** (
            -_DEFENSIVE_DF / 2 - half_dim
        )
        defensive *= (
            poch(_DEFENSIVE_DF / 2, half_dim)
            / (_DEFENSIVE_DF * _DEFENSIVE_SCALE**2 / 2) ** half_dim
        )
        return (1 - _DEFENSIVE_WEIGHT) * kernels / bandwidth ** (
            2 * half_dim
        ) + _DEFENSIVE_WEIGHT * defensive

    def _whiten(self, unconstrained: Array) -> Array:
        return np.linalg.solve(self.root, (unconstrained - self.centre).T).T
