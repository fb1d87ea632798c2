"""Training and calibration of the curve classifier, and its fitted state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import log_softmax

from likewise.errors import DataError, TooLargeError
from likewise.models.applications.curves import scoring
from likewise.models.applications.curves.calibration import (
    ClassDistribution,
    compute_bonferroni_pvalues,
    estimate_temperature,
)
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.estimation import FOLD_COUNT, estimate_curve_model
from likewise.models.applications.curves.model import CurveModel
from likewise.models.applications.curves.unwarped import (
    UnwarpedModel,
    choose_grid_size,
    interpolate_curves,
)
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng, parallel_map
from likewise.report.progress import iterate_with_progress

_DEFAULT_ANCHORS = 7
#: The fewest curves, beyond one for each class, from which a covariance is estimated.
_MIN_UNWARPED_DF = 20
_MAX_COORDINATES = 100
_MAX_SPLINES = 5_000
_MAX_VALUES = 5_000_000
#: About this many curves are held out and scored under every class.
_CALIBRATION_CURVE_COUNT = 200
#: A held-out curve still influences the alignment of its class, so its score is optimistic,
#: especially in small classes. This correction was estimated by nested cross-validation.
_LEAKAGE_CORRECTION = 5.0
#: Values are clipped at this many standard deviations, so that squares stay finite.
_MAX_STANDARD_SCORE = 1e3


@dataclass(frozen=True)
class Standardizer:
    """The centre and scale of each coordinate, and the time scale. Fields are saved keys."""

    centre: Array
    scale: Array
    duration: float

    @classmethod
    def from_curves(cls, curves: CurveBatch) -> Standardizer:
        winsorized = np.clip(curves.values, *np.nanquantile(curves.values, [0.01, 0.99], axis=0))
        winsorized = np.where(
            np.nanmax(winsorized, 0) > np.nanmin(winsorized, 0), winsorized, curves.values
        )
        size = np.nanmax(np.abs(winsorized), axis=0) + 1e-300
        scale = np.nanstd(winsorized / size, axis=0) * size
        is_varying = np.nanmax(winsorized, 0) > np.nanmin(winsorized, 0)
        duration = float(np.median(curves.durations))
        return cls(np.nanmean(winsorized, axis=0), np.where(is_varying, scale, 1.0), duration)

    def transform(self, curves: CurveBatch) -> CurveBatch:
        values = np.clip(
            (curves.values - self.centre) / self.scale, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE
        )
        return replace(curves, times=curves.times / self.duration, values=values)


@dataclass(frozen=True)
class TrainedState:
    """The fitted state of a classifier. The field names are keys of saved files."""

    units: Standardizer
    model: CurveModel
    #: The number of training curves in each class.
    sizes: Array
    #: The distributions of the log durations, if used, and of the outlier statistics.
    durations: ClassDistribution | None
    oddities: ClassDistribution
    temperature: float
    #: Present if the training curves needed no alignment.
    unwarped: UnwarpedModel | None = None

    def compute_log_prior(self, curves: CurveBatch) -> Array:
        """Return log probabilities (curves, classes) given class sizes and durations only."""
        return _compute_log_prior(self.sizes, self.durations, curves)

    def compute_offsets(self, curves: CurveBatch) -> Array:
        """Return what is added to the tempered log-likelihoods, shaped (curves, classes)."""
        log_prior = self.compute_log_prior(curves)
        return log_prior + self.unwarped.compute_scores(curves) if self.unwarped else log_prior

    def compute_log_probabilities(self, curves: CurveBatch, loglik: Array) -> Array:
        return log_softmax(loglik / self.temperature + self.compute_offsets(curves), axis=1)

    def compute_scores(
        self, curves: CurveBatch, seed: int | None, n_jobs: int
    ) -> scoring.ClassScores:
        offsets = self.temperature * self.compute_offsets(curves)
        score_batch = partial(
            scoring.score_classes, self.model, temperature=self.temperature, seed=seed
        )
        return _score_in_batches(score_batch, curves, offsets, n_jobs, "Classifying curves")

    def compute_pvalues(self, curves: CurveBatch, scores: scoring.ClassScores) -> Array:
        """Return goodness-of-fit p-values (curves, classes) from the outlier statistics."""
        two_sided, one_sided = np.split(
            self.oddities.standardize(scores.outlier_statistics), [1], axis=2
        )
        if self.durations is not None:
            durations = self.durations.standardize(np.log(curves.durations)[:, None, None])
            two_sided = np.concatenate([two_sided, durations], axis=2)
        return compute_bonferroni_pvalues(two_sided, one_sided)

    @classmethod
    def restore(cls, content: Mapping[str, Any]) -> TrainedState:
        """Invert `asdict`, and validate shapes: the compiled kernels do no bounds checks."""
        trained = cls(
            Standardizer(**content["units"]),
            CurveModel(**content["model"]),
            content["sizes"],
            content["durations"] and ClassDistribution(**content["durations"]),
            ClassDistribution(**content["oddities"]),
            content["temperature"],
            UnwarpedModel(**content["unwarped"]) if content.get("unwarped") else None,
        )
        model, (class_count, coordinate_count, size) = trained.model, trained.model.mean.shape
        dim, distributions = len(model.root), [(trained.oddities, 3), (trained.durations, 1)]
        signed = [
            (model.mean, (class_count, coordinate_count, max(size, 4))),
            (model.log_scale, model.mean.shape),
            (model.root, (max(dim, 4),) * 2),
            (
                np.linalg.cholesky(model.correlation),
                (class_count, coordinate_count, coordinate_count),
            ),
            (trained.units.centre, (coordinate_count,)),
            *(
                (distribution.centre, (class_count, n))
                for distribution, n in distributions
                if distribution
            ),
        ]
        positive = [
            (model.process, (class_count, coordinate_count, 6)),
            (trained.sizes, (class_count,)),
            (trained.units.scale, (coordinate_count,)),
            (np.array([model.dof, trained.temperature, trained.units.duration]), (3,)),
            *(
                (distribution.spread, (class_count, n))
                for distribution, n in distributions
                if distribution
            ),
        ]
        if unwarped := trained.unwarped:
            feature_count = coordinate_count * max(len(unwarped.covariance) // coordinate_count, 2)
            signed.append((unwarped.means, (class_count, feature_count)))
            signed.append((np.linalg.cholesky(unwarped.covariance), (feature_count,) * 2))
            positive.append((np.array(unwarped.temperature), ()))
        for array, shape in signed + positive:
            if array.shape != shape or array.dtype != float or not np.isfinite(array).all():
                raise ValueError("a classifier array has an invalid shape, dtype or value")
        if any(array.min() <= 0 for array, _ in positive) or np.abs(model.log_scale).max() > 50:
            raise ValueError("a scale of the classifier is out of range")
        return trained


def train_classifier(
    raw: CurveBatch,
    labels: Array,
    anchors: int | None,
    use_duration: bool,
    seed: int | None,
    n_jobs: int,
) -> TrainedState:
    """Estimate the model, then calibrate it on curves scored by out-of-fold templates.

    If `anchors` is None, curves whose warps are below the sampling interval count as aligned. They
    get no inner anchors, and their log odds are averaged with those of an `UnwarpedModel`.
    """
    sizes, rng = np.bincount(labels).astype(float), make_rng(seed, 0)
    class_count = len(sizes)
    _check_size(raw, class_count)
    units = Standardizer.from_curves(raw)
    curves = units.transform(raw)
    model, folds = estimate_curve_model(
        curves, labels, _DEFAULT_ANCHORS if anchors is None else anchors, rng
    )
    # A warp of less than one sampling interval only absorbs differences in amplitude.
    is_aligned = anchors is None and model.warp_sd * (np.median(curves.lengths) - 1) < 1
    if is_aligned:
        model, folds = estimate_curve_model(curves, labels, 0, rng)

    def fit_durations(used: Array) -> ClassDistribution | None:
        logs = np.log(curves.durations)[used, None]
        return ClassDistribution.fit(logs, labels[used], class_count) if use_duration else None

    max_per_class = max(FOLD_COUNT, _CALIBRATION_CURVE_COUNT // class_count)
    # Hold out a subset of the classes, so that the cost is not quadratic in their number.
    sampled_classes = range(
        0, class_count, -(-class_count * FOLD_COUNT // _CALIBRATION_CURVE_COUNT)
    )
    held_out = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == k))[:max_per_class] for k in sampled_classes]
    )
    templates = folds[held_out, None] * class_count + np.arange(class_count)
    score_batch = partial(scoring.screen_classes, model, seed=seed)
    scores = _score_in_batches(score_batch, curves.take(held_out), templates, n_jobs, "Calibrating")
    by_fold = np.array(
        [_compute_log_prior(sizes, fit_durations(folds != f), curves) for f in range(FOLD_COUNT)]
    )
    # A class with one curve has no out-of-fold template.
    has_template = sizes[labels[held_out]] > 1
    loglik, log_prior = (
        scores.loglik[has_template],
        by_fold[folds[held_out], held_out][has_template],
    )
    fitted_temperature = estimate_temperature(
        loglik, log_prior, labels[held_out][has_template], curves.is_observed.sum() / len(curves)
    )
    unwarped = None
    if is_aligned and len(curves) - class_count >= _MIN_UNWARPED_DF:
        unwarped = _train_unwarped(curves, labels, folds, by_fold[folds, np.arange(len(curves))])
        # Doubling both temperatures averages the log odds of the two models.
        fitted_temperature, unwarped = (
            2 * fitted_temperature,
            replace(unwarped, temperature=2 * unwarped.temperature),
        )
    true_class_statistics = scores.outlier_statistics[np.arange(len(held_out)), labels[held_out]]
    outlier_distribution, correction = (
        ClassDistribution.fit(true_class_statistics, labels[held_out], class_count),
        1 + _LEAKAGE_CORRECTION / sizes.mean(),
    )
    return TrainedState(
        units,
        model.take(FOLD_COUNT * class_count + np.arange(class_count)),
        sizes,
        fit_durations(np.arange(len(curves))),
        replace(outlier_distribution, spread=outlier_distribution.spread * np.sqrt(correction)),
        fitted_temperature * correction,
        unwarped,
    )


def _train_unwarped(
    curves: CurveBatch, labels: Array, folds: Array, log_prior: Array
) -> UnwarpedModel:
    """Fit the unwarped model, with a temperature cross-validated over `folds`."""
    features, _ = interpolate_curves(curves, choose_grid_size(curves))
    sizes, held_out_loglik = np.bincount(labels), np.empty_like(log_prior)
    for fold in np.unique(folds):
        held_out = folds == fold
        model = UnwarpedModel.fit(features[~held_out], labels[~held_out], len(sizes))
        held_out_loglik[held_out] = model.compute_scores(curves.take(np.flatnonzero(held_out)))
    has_template = sizes[labels] > 1
    divisor = estimate_temperature(
        held_out_loglik[has_template],
        log_prior[has_template],
        labels[has_template],
        features.shape[1],
    )
    return replace(UnwarpedModel.fit(features, labels, len(sizes)), temperature=divisor)


def _compute_log_prior(
    sizes: Array, durations: ClassDistribution | None, curves: CurveBatch
) -> Array:
    logs = np.tile(np.log(sizes), (len(curves), 1))
    if durations is not None:
        logs += durations.log_density(np.log(curves.durations)[:, None, None])
    return log_softmax(logs, axis=1)


def _score_in_batches(
    score_batch: Callable[[CurveBatch, Array], scoring.ClassScores],
    curves: CurveBatch,
    rows: Array,
    n_jobs: int,
    label: str,
) -> scoring.ClassScores:
    """Apply `work` to batches of curves and their `rows`, which have a column for each class."""
    batches = scoring.split_batches(curves, rows.shape[1])
    tasks = ((curves.take(batch), rows[batch]) for batch in batches)
    results = parallel_map(lambda task: score_batch(*task), tasks, n_jobs)
    return scoring.concatenate_scores(list(iterate_with_progress(results, label, len(batches))))


def _check_size(curves: CurveBatch, class_count: int) -> None:
    coordinate_count = curves.values.shape[1]
    if coordinate_count > _MAX_COORDINATES:
        raise TooLargeError(
            f"The curves have {coordinate_count:,} coordinates, and the limit is "
            f"{_MAX_COORDINATES}. Each curve must be shaped (points, coordinates): are they "
            "transposed?"
        )
    if class_count * coordinate_count > _MAX_SPLINES:
        raise TooLargeError(
            f"{class_count:,} classes of {coordinate_count} coordinates need "
            f"{class_count * coordinate_count:,} mean curves, and the limit is {_MAX_SPLINES:,}."
        )
    if curves.values.size > _MAX_VALUES:
        raise TooLargeError(
            f"Training on {curves.values.size:,} values needs about {curves.values.size / 2e6:.0f} "
            f"GB, and the limit is {_MAX_VALUES:,} values. Use fewer curves, or fewer points."
        )
    if not (is_observed := curves.is_observed.any(0)).all():
        raise DataError(
            f"Coordinate {is_observed.argmin() + 1} of {coordinate_count} is missing in every "
            "curve."
        )
