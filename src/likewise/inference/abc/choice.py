"""ABC model choice, with diagnostics of its reliability."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from likewise.errors import DataError, ModelError, check_choice
from likewise.inference.abc.metrics import Metric, compute_robust_scales
from likewise.inference.abc.posterior import describe_failed_simulations
from likewise.inference.abc.runner import DistanceFunction, Runner, Stage
from likewise.inference.abc.sampling import Settings, compute_target_distances
from likewise.inference.abc.sources import SimulationSource
from likewise.inference.comparison.result import compute_log_prior
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TRAINING_SIZE, _MAX_CONFORMAL_SIZE = 80_000, 3000
#: Below this resemblance no model fits, and above this error rate they cannot be told apart.
_MIN_RESEMBLANCE, _MAX_ERROR_RATE = 0.01, 0.25


@dataclass(repr=False)
class Choice(Reportable):
    """Posterior probabilities of models given the summaries, as returned by `likewise.abc`.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per model, best first: `probability`, its Monte Carlo `se`, the `acceptance` rate
        and `resemblance`.
    confusion : pandas.DataFrame
        The fraction of each model's held-out simulations (rows) that the classifier assigns to each
        model (columns).
    error_rate : float
        The misclassification rate on held-out simulations, weighted by the prior weights.
    simulations : int
        The total number of simulations.
    failed : int
        The number of simulations that raised an exception or had non-finite summaries.
    status : {"ok", "misfit", "poor-separation"}
        "misfit" if every `resemblance` is below 0.01; otherwise "poor-separation" if `error_rate`
        is above 0.25.
    notes : list of str
        Warnings and remarks on interpretation.
    """

    table: pd.DataFrame
    confusion: pd.DataFrame
    error_rate: float
    simulations: int
    failed: int
    status: str
    notes: list[str]

    @property
    def best(self) -> Any:
        """The name of the most probable model."""
        return self.table.index[0]

    @property
    def probabilities(self) -> pd.Series:
        """The posterior probability of each model, best first."""
        return self.table["probability"]

    @property
    def resemblance(self) -> pd.Series:
        """For each model, the fraction of its simulations at least as outlying as the data."""
        return self.table["resemblance"]

    def bayes_factor(self, first: Any, second: Any) -> float:
        """Return the Bayes factor of `first` against `second`, given the summaries.

        Parameters
        ----------
        first, second : hashable
            Model names.

        Returns
        -------
        float
            The ratio of their acceptance rates, which excludes the prior weights.
        """
        for name in (first, second):
            check_choice("model", name, self.table.index)
        with np.errstate(all="ignore"):
            return float(self.table.loc[first, "acceptance"] / self.table.loc[second, "acceptance"])

    def summary(self) -> Summary:
        """Return the printable summary: probabilities, confusion matrix and notes."""
        facts = {"Best": self.best, "Error rate": f"{self.error_rate:.1%} on simulated data"}
        facts |= {"Simulations": f"{self.simulations:,}", "Status": self.status}
        tables = {"": self.table, "Simulations of each model (rows), as assigned": self.confusion}
        return Summary("Approximate model choice", facts, tables, self.notes)

    def plot(self) -> Figure:
        """Return a Matplotlib figure of the probabilities and the confusion matrix."""
        from likewise.report.plots import abc_plots

        return abc_plots.plot_model_choice(self.table, self.confusion)


class _ClassifierMetric(Metric):
    """Uses the centred log probabilities of the models, from boosted trees, as summaries."""

    def __init__(self, tables: list[Array]) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier

        min_leaf_size = int(np.clip(min(map(len, tables)) // 200, 5, 150))
        self.trees = HistGradientBoostingClassifier(
            max_iter=150,
            max_leaf_nodes=24,
            min_samples_leaf=min_leaf_size,
            l2_regularization=1,
            max_features=0.5,
            class_weight="balanced",
            n_iter_no_change=5,
            random_state=0,
        )
        self.trees.fit(np.vstack(tables), np.repeat(range(len(tables)), [len(t) for t in tables]))

    def compute_summaries(self, statistics: Array) -> Array:
        log_probabilities = np.log(np.maximum(self.trees.predict_proba(statistics), 1e-4))
        return (
            log_probabilities
            - log_probabilities.mean(axis=1, keepdims=True)
            + 0 * statistics[:, :1]
        )


def choose_model(
    sources: Mapping[Any, SimulationSource],
    settings: Settings,
    distance: Callable[..., float] | None,
    prior_weights: Mapping[Any, float] | None,
    runner: Runner,
) -> Choice:
    """Train a classifier, test it, and count each model's simulations near the data."""
    names = list(sources)
    if len(names) < 2 or settings.budget < 200 * len(names):
        raise ModelError(
            "Model choice needs two models or more, and a budget of 200 for each; "
            f"got {len(names)} models and budget={settings.budget}."
        )
    weights = np.exp(compute_log_prior(names, prior_weights))
    weights /= weights.sum()
    models = list(sources.values())
    target = models[0].target
    if not all(np.array_equal(source.target, target) for source in models):
        raise DataError("The models must all be of the same observed data.")
    uses_raw_summaries = settings.uses_raw_summaries(distance)
    if uses_raw_summaries and models[0].summaries is None:
        raise ModelError("epsilon= and distance= apply to summaries of your own: give summaries=.")
    runner.set_signature(models, settings)
    pilot_size = min(int(0.7 * settings.budget), _MAX_TRAINING_SIZE) // len(names)
    pilots = [runner.run_stage(source, source.prior.draw, pilot_size) for source in models]
    for name, pilot in zip(names, pilots, strict=True):
        if len(pilot.points) < 50:
            raise ModelError(f"Nearly all simulations of {name!r} failed. {pilot.cause}")
    training, testing = zip(
        *(np.split(p.statistics, [len(p.points) * 7 // 8]) for p in pilots), strict=True
    )
    if not np.ptp(np.vstack(training), axis=0).any():
        raise DataError(
            "Every summary is constant over the simulations, so none tells models apart."
        )
    classifier = _ClassifierMetric(list(training))
    assigned = [
        (classifier.compute_summaries(rows) + np.log(weights)).argmax(axis=1) for rows in testing
    ]
    confusion = np.array([np.bincount(a, minlength=len(names)) / len(a) for a in assigned])

    compute_distances = partial(
        compute_target_distances, Metric(distance) if uses_raw_summaries else classifier, target
    )
    remaining_budget = (settings.budget - runner.simulation_count) // len(names)
    final_stages, rates, counts = _estimate_acceptance_rates(
        models, runner, compute_distances, remaining_budget, settings
    )
    scales = compute_robust_scales(np.vstack(training))
    resemblance = [_compute_resemblance(p.statistics / scales, target / scales) for p in pilots]
    columns = _compute_probabilities(weights, rates, counts, [s.simulated for s in final_stages])
    table = pd.DataFrame({**columns, "acceptance": rates, "resemblance": resemblance}, names)
    stages = [*pilots, *final_stages]
    choice = Choice(
        table.sort_values("probability", ascending=False, kind="stable"),
        pd.DataFrame(confusion, names, names),
        float(1 - weights @ np.diag(confusion)),
        runner.simulation_count,
        sum(stage.failed for stage in stages),
        "ok",
        [],
    )
    for k, (name, source) in enumerate(sources.items()):
        notes = describe_failed_simulations(stages[k :: len(names)], source.prior.names)
        choice.notes += [f"In {name}, {note}" for note in notes]
    return _set_status(choice)


def _compute_probabilities(
    weights: Array, rates: Array, counts: Array, simulated: list[int]
) -> dict[str, Array]:
    """Return each model's posterior probability and its Monte Carlo error."""
    probabilities = weights * rates / (weights @ rates)
    # Each count is Poisson; a zero count is replaced by 0.5, so that no error is zero.
    variances = (weights / (weights @ rates)) ** 2 * np.maximum(counts, 0.5) / np.square(simulated)
    jacobian = np.eye(len(weights)) - probabilities[:, None]
    return {"probability": probabilities, "se": np.sqrt(jacobian**2 @ variances)}


def _estimate_acceptance_rates(
    models: list[SimulationSource],
    runner: Runner,
    compute_distances: DistanceFunction,
    remaining_budget: int,
    settings: Settings,
) -> tuple[list[Stage], Array, Array]:
    """Simulate from each model. Return the stages, acceptance rates and acceptance counts."""
    epsilon, draws = settings.epsilon, min(settings.draws, remaining_budget * len(models) // 10)
    max_kept, max_distance = (draws, np.inf) if epsilon is None else (1, epsilon)
    # With epsilon, each model runs until its acceptance rate is precise.
    stages = [
        runner.run_stage(
            source,
            source.prior.draw,
            remaining_budget,
            compute_distances,
            max_kept,
            max_distance,
            lambda stage: (
                epsilon is not None
                and (stage.within >= draws or stage.within < stage.simulated / 1e5 - 1)
            ),
        )
        for source in models
    ]
    counts = np.array([stage.within for stage in stages], float)
    simulated = np.array([stage.simulated for stage in stages], float)
    if epsilon is None:
        cutoff = np.sort(np.concatenate([stage.distances for stage in stages]))[:draws][-1]
        counts = np.array(
            [np.sum(s.distances <= cutoff) + s.ties * (s.distances[-1] <= cutoff) for s in stages],
            float,
        )
    if not counts.any():
        nearest = min(stage.nearest for stage in stages)
        raise ModelError(f"The tolerance accepted no simulation: the nearest was at {nearest:.3g}.")
    return stages, counts / simulated, counts


def _compute_resemblance(simulated: Array, target: Array) -> float:
    """Return a conformal p-value from the local outlier factor and the Mahalanobis distance."""
    from scipy.stats import rankdata
    from sklearn.neighbors import LocalOutlierFactor

    rows = np.vstack([simulated[:_MAX_CONFORMAL_SIZE], target])
    transformed = np.arcsinh(rows - np.median(rows, axis=0))
    # Discrete summaries tie, which would give some neighbourhoods no size.
    transformed += 0.02 * make_rng(0).standard_normal(rows.shape)
    half = len(rows) // 2
    outlier_factor = LocalOutlierFactor(min(20, half - 1), novelty=True).fit(transformed[:half])
    scores = ndtri((rankdata(rows, axis=0) - 0.5) / len(rows))
    covariance = np.cov(scores[:half], rowvar=False) + 0.01 * np.eye(len(target))
    squared_distances = np.einsum(
        "ij,ji->i", scores[half:], np.linalg.solve(covariance, scores[half:].T)
    )
    conformity = [outlier_factor.score_samples(transformed[half:]), -squared_distances]
    ranks = rankdata(conformity, "max", axis=1).min(axis=0)
    return float(np.mean(ranks <= ranks[-1]))


def _set_status(choice: Choice) -> Choice:
    status, notes = "ok", []
    if choice.resemblance.max() < _MIN_RESEMBLANCE:
        status = "misfit"
        notes.append(
            "The data resemble none of these models, so their probabilities mean little: under "
            "each, fewer than 1% of simulations are as odd."
        )
    if choice.error_rate > _MAX_ERROR_RATE:
        status = "poor-separation" if status == "ok" else status
        notes.append(
            f"These summaries separate the models poorly: {choice.error_rate:.0%} of simulated "
            "data sets are given to the wrong one. The full data may favour another model."
        )
    notes.append(
        "Probabilities are given the summaries, and can differ from those given the data. Where "
        "the likelihood can be written down, use likewise.compare."
    )
    return replace(choice, status=status, notes=[*notes, *choice.notes])
