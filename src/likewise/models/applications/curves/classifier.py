"""`CurveClassifier`: the scikit-learn estimator for the warped-curve model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from likewise.data.archive import write_archive
from likewise.errors import (
    DataError,
    LikewiseError,
    check_choice,
    check_integer,
    check_positive,
    format_unknown_name,
)
from likewise.inference.comparison.result import Comparison
from likewise.keywords import check_keywords
from likewise.models.applications.curves import scoring
from likewise.models.applications.curves.comparison import compare_curve
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.model import evaluate_splines
from likewise.models.applications.curves.readers import (
    TableLayout,
    is_table,
    read_curves,
    read_labels,
)
from likewise.models.applications.curves.training import TrainedState, train_classifier
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import parallel_map
from likewise.report.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ANCHORS = 30
#: A curve fits no class if its p-value under every class is below this.
_OUTLIER_ALPHA = 0.01


class UntrainedError(LikewiseError, NotFittedError):
    """The classifier was used before `fit`."""


class CurveClassifier(ClassifierMixin, BaseEstimator):
    """Classify curves by the likelihood of a time-warped class mean plus a Gaussian process.

    The curves `X` of every method are a list of (points, coordinates) arrays, with NaN for gaps, or
    of (times, values) pairs; a wide table with a row per curve; or a long table with the columns
    `id`, `time` and `coordinates`. Results for a long table are in sorted id order.

    Parameters
    ----------
    anchors : int, optional
        The number of inner points of a warp, from 0 to 30. The default is 7, unless the fitted
        warps are smaller than the sampling interval: then it is 0, and the log odds are averaged
        with those from discriminant analysis of the unwarped curves.
    use_duration : bool
        Whether a curve's duration is evidence about its class.
    id, time : str
        The columns of a long table that hold the curve id and the time.
    coordinates : sequence of str, optional
        The measurement columns of a long table. By default all others that vary within a curve.
    seed : int or None
        The seed for training and for Monte Carlo integration.
    n_jobs : int
        The number of parallel workers.

    Examples
    --------
    >>> train, test = lw.dataset("gestures_train"), lw.dataset("gestures_test")
    >>> classifier = lw.CurveClassifier().fit(train, "person")
    >>> results = classifier.classify(test)
    """

    trained_: TrainedState
    classes_: Array
    coordinates_: list[str] | None
    #: The name of the column that the labels came from, if they did.
    label_: str | None
    #: The number of points in a row, after training on an array or a wide table.
    n_features_in_: int

    @check_keywords
    def __init__(
        self,
        *,
        anchors: int | None = None,
        use_duration: bool = True,
        id: str = "curve",
        time: str = "time",
        coordinates: Sequence[str] | None = None,
        seed: int | None = 0,
        n_jobs: int = 1,
    ) -> None:
        self.anchors, self.use_duration = anchors, use_duration
        self.id, self.time, self.coordinates = id, time, coordinates
        self.seed, self.n_jobs = seed, n_jobs

    def fit(self, X: Any, y: Any = None) -> CurveClassifier:
        """Train the classifier.

        Parameters
        ----------
        X : curves
            The training curves.
        y : labels
            One label per curve. For a long table: a column name, a dict or Series by id, a label
            per row, or a label per curve in order of first appearance.

        Returns
        -------
        CurveClassifier
            This classifier, fitted.
        """
        if self.anchors is not None:
            check_integer("anchors", self.anchors, 0, _MAX_ANCHORS)
        parallel_map(len, (), self.n_jobs)  # Validate n_jobs before training.
        coordinates = [self.coordinates] if isinstance(self.coordinates, str) else self.coordinates
        layout = TableLayout(self.id, self.time, coordinates)
        curves, names = read_curves(X, layout, y)
        labels = read_labels(X, y, layout, curves.ids)
        if (missing := pd.isna(labels)).any():
            raise DataError(f"Curve {curves.ids[missing].tolist()[0]!r} has no label.")
        codes, classes = pd.factorize(labels, sort=True)
        if len(classes) < 2:
            raise DataError(f"All the curves are of one class, {classes.tolist()[0]!r}.")
        if labels.dtype.kind == "f" and (labels % 1).any() and 2 * len(classes) > len(labels):
            raise DataError(
                f"y is continuous: it has {len(classes)} distinct values for {len(labels)} curves, "
                f"such as {labels[0]:g}. Give a class label for each curve."
            )
        anchors = None if self.anchors is None else int(self.anchors)
        self.trained_ = train_classifier(
            curves, codes, anchors, bool(self.use_duration), self.seed, self.n_jobs
        )
        if hasattr(self, "n_features_in_"):
            del self.n_features_in_
        if names is None and len(getattr(X, "shape", ())) > 1:
            self.n_features_in_ = X.shape[1]
        self.classes_, self.coordinates_ = classes, names
        self.label_ = y if isinstance(y, str) else None
        return self

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each curve in `X`."""
        best = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities (curves, classes), in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba(X)`."""
        curves = self._get_trained().units.transform(self._read_curves(X))
        return self.trained_.compute_log_probabilities(curves, self._compute_scores(curves).loglik)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on `X`. `y` and `sample_weight` take the forms of `y` in `fit`."""
        is_correct = self.labels(X, y) == self.predict(X)
        if sample_weight is not None:
            sample_weight = self.labels(X, sample_weight)
        return float(np.average(is_correct, weights=sample_weight))

    def labels(self, X: Any, y: Any) -> Array:
        """Return the label that `y` assigns to each curve of `X`, in the order of the results."""
        return read_labels(X, y, self._get_layout(), self._read_curves(X).ids)

    def classify(self, X: Any) -> pd.DataFrame:
        """Classify curves, and flag those that fit no class.

        Parameters
        ----------
        X : curves
            The curves to classify.

        Returns
        -------
        DataFrame
            A row per curve: `prediction`, its `probability`, the largest goodness-of-fit p-value
            `fit_pvalue`, `fits_no_class` if that is below 0.01, and `p(class)` for each class.
        """
        curves = self._get_trained().units.transform(self._read_curves(X))
        scores = self._compute_scores(curves)
        probabilities = np.exp(self.trained_.compute_log_probabilities(curves, scores.loglik))
        pvalues = self.trained_.compute_pvalues(curves, scores).max(axis=1)
        columns = {
            "prediction": self.classes_[probabilities.argmax(axis=1)],
            "probability": probabilities.max(axis=1),
            "fit_pvalue": pvalues,
            "fits_no_class": pvalues < _OUTLIER_ALPHA,
        }
        columns |= {f"p({name})": p for name, p in zip(self.classes_, probabilities.T, strict=True)}
        return pd.DataFrame(columns, pd.Index(curves.ids, name=self.id))

    def compare(
        self,
        X: Any,
        curve: Any = None,
        *,
        method: Literal["auto", "bridge", "truncated"] = "auto",
        tol: float = 0.25,
    ) -> Comparison:
        """Compare the likelihoods of the classes for one curve.

        Parameters
        ----------
        X : curves
            A single curve, or several if `curve` is given.
        curve : optional
            The id of the curve to select from `X`.
        method : {"auto", "bridge", "truncated"}
            "auto" is "bridge", for bridge sampling. "truncated" is Olsen's estimator.
        tol : float
            The target standard error of a log ratio, for classes whose probability could reach
            0.01.

        Returns
        -------
        Comparison
            The ranked classes, with log ratios, standard errors and calibrated probabilities.
        """
        check_choice("method", method, ["auto", "bridge", "truncated"])
        check_positive("tol", tol)
        trained = self._get_trained()
        selected = trained.units.transform(self._select_curve(X, curve))
        return compare_curve(trained, selected, self.classes_.tolist(), method, tol, self.seed)

    def align(self, X: Any, y: Any = None) -> pd.DataFrame:
        """Align curves by their most probable warp.

        Parameters
        ----------
        X : curves
            The curves to align.
        y : labels, optional
            The class to align each curve to. By default the predicted class.

        Returns
        -------
        DataFrame
            A long table, with times measured from each curve's start. `warped_time` runs from about
            0 to 1, and `mean(z)` is the class mean of the coordinate `z` at that time.
        """
        raw, trained = self._read_curves(X), self._get_trained()
        curves, model = trained.units.transform(raw), trained.model
        codes = self._encode_labels(self.predict(X) if y is None else self.labels(X, y))
        latents = scoring.find_latent_modes(model, curves, codes, self.seed)
        warped = model.warp_times(curves, model.compute_effects(latents))
        means = evaluate_splines(model.mean, warped, codes[curves.curve_index])
        means = trained.units.centre + trained.units.scale * means
        names = self._get_coordinate_names()
        leading_columns = (
            raw.ids[raw.curve_index],
            self.classes_[codes][raw.curve_index],
            raw.times,
            warped,
        )
        frame = pd.DataFrame(dict(enumerate([*leading_columns, *raw.values.T, *means.T])))
        column_names = [self.id, "class", self.time, "warped_time", *names]
        return frame.set_axis(column_names + [f"mean({name})" for name in names], axis=1)

    def plot(self, X: Any, y: Any = None, coordinate: str | None = None) -> Figure:
        """Plot the recorded curves, the aligned curves and the warps of each class.

        Parameters
        ----------
        X, y
            As in `align`.
        coordinate : str, optional
            The coordinate to plot. By default the first.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from likewise.report.plots.curves import plot_alignment

        names = self._get_coordinate_names()
        check_choice("coordinate", coordinate := coordinate or names[0], names)
        k = 4 + names.index(coordinate)
        return plot_alignment(self.align(X, y).iloc[:, [0, 1, 2, 3, k, k + len(names)]])

    def summary(self) -> Summary:
        """Return the training set size and the fitted warp, tail and calibration parameters."""
        trained = self._get_trained()
        metadata: dict[str, object] = {
            "Training curves": int(trained.sizes.sum()),
            "Classes": len(self.classes_),
            "Coordinates": ", ".join(self._get_coordinate_names()),
            "Inner anchors": trained.model.segment_count - 1,
            "Warp sd": f"{trained.model.warp_sd:.1%} of a curve's duration",
            "Tails": f"Student t, {trained.model.dof:g} degrees of freedom",
            "Temperature": f"{trained.temperature:.3g}",
        }
        notes = [
            f"The class {name!r} has one training curve, so its spread is a guess."
            for name in self.classes_[trained.sizes == 1].tolist()
        ]
        return Summary("Warped-curve classifier", metadata, notes=notes)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a data-only file for `likewise.load`. It holds no training curves."""
        content = {"trained": asdict(self._get_trained()), "options": self.get_params()}
        content |= {"classes": self.classes_, "coordinates": self.coordinates_}
        content["label"] = self.label_
        # n_jobs is not saved, so that loading a file never starts worker processes.
        del content["options"]["n_jobs"]
        write_archive(path, "curve-classifier", content)

    @classmethod
    def restore(cls, content: Mapping[str, Any]) -> CurveClassifier:
        """Rebuild a classifier from the archive `content` that `save` wrote."""
        restored = cls(**content["options"], n_jobs=1)
        restored.trained_ = TrainedState.restore(content["trained"])
        restored.classes_, restored.coordinates_ = content["classes"], content["coordinates"]
        restored.label_ = content["label"]
        class_count, coordinate_count, _ = restored.trained_.model.mean.shape
        if (
            restored.classes_.shape != (class_count,)
            or len(restored._get_coordinate_names()) != coordinate_count
        ):
            raise ValueError("the class or coordinate names do not match the array shapes")
        return restored

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def _get_trained(self) -> TrainedState:
        if not hasattr(self, "trained_"):
            raise UntrainedError("This classifier is not fitted yet. Call fit(curves, labels).")
        return self.trained_

    def _get_coordinate_names(self) -> list[str]:
        coordinate_count = len(self._get_trained().units.scale)
        return self.coordinates_ or [f"y{k + 1}" for k in range(coordinate_count)]

    def _get_layout(self) -> TableLayout:
        return TableLayout(self.id, self.time, self.coordinates_)

    def _read_curves(self, X: Any) -> CurveBatch:
        coordinate_count = len(self._get_coordinate_names())
        curves, _ = read_curves(X, self._get_layout())
        if curves.values.shape[1] != coordinate_count:
            raise DataError(
                f"These curves have {curves.values.shape[1]} coordinates, and the training curves "
                f"had {coordinate_count}. Give a list of arrays shaped (points, coordinates)."
            )
        return curves

    def _select_curve(self, X: Any, curve: Any) -> CurveBatch:
        is_list = isinstance(X, list) and len(X) == 1
        curves = self._read_curves(X if is_table(X) or is_list or curve is not None else [X])
        ids = curves.ids.tolist()
        if curve is None and len(ids) > 1:
            raise DataError(f"There are {len(ids)} curves. Select one, as in curve={ids[0]!r}.")
        if curve is not None and curve not in ids:
            raise DataError(format_unknown_name("curve", curve, ids))
        return curves.take(np.array([0 if curve is None else ids.index(curve)]))

    def _encode_labels(self, labels: Array) -> Array:
        codes = pd.Index(self.classes_).get_indexer(labels)
        if (codes < 0).any():
            raise DataError(
                format_unknown_name("class", labels[codes < 0].tolist()[0], self.classes_)
            )
        return codes

    def _compute_scores(self, curves: CurveBatch) -> scoring.ClassScores:
        return self.trained_.compute_scores(curves, self.seed, self.n_jobs)
