"""The marginal likelihood of a Bayesian model, computed by the model comparison engine."""

import numpy as np

from likewise.inference.comparison.candidates import (
    build_comparison,
    evaluate_exact_terms,
    sample_remaining_blocks,
)
from likewise.inference.model import Model
from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation

_TARGET_ERROR = 0.02


class EvidenceLikelihood(Likelihood):
    """The likelihood of a model with no free parameters."""

    def __init__(self, model: Model, method: str, seed: int | None) -> None:
        self.parameters, self.name = model.parameters, model.description
        self.estimate = evaluate_exact_terms(model.at(), method, seed)
        sample_remaining_blocks([self.estimate], np.zeros(1), _TARGET_ERROR, seed)
        self.method = "monte-carlo" if self.estimate.sampling_diagnostics else "quadrature"

    def get_starts(self) -> Array:
        return np.empty((1, 0))

    def evaluate(self, x: Array) -> Evaluation:
        return Evaluation(float(self.estimate.value), np.empty(0), np.empty((0, 0)))

    def estimate_error(self, x: Array) -> float:
        return self.estimate.se

    def get_notes(self, x: Array) -> list[str]:
        return list(build_comparison({self.name: self.estimate}, None, np.inf).notes)
