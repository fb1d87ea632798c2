"""The output of `likewise classify` and `likewise demo`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from likewise.cli import options as shared
from likewise.errors import format_truncated_list
from likewise.inference.comparison.result import Comparison
from likewise.models.applications.curves.classifier import CurveClassifier
from likewise.numerics.arrays import Array
from likewise.report.summary import Summary

#: The columns of `CurveClassifier.classify` that come before the class probabilities.
_LEADING_COLUMN_COUNT = 4
_MAX_LISTED_CURVES = 250


@dataclass(frozen=True)
class CurveReport:
    """Classified test curves, their accuracy, and the comparison of one of them."""

    classifier: CurveClassifier
    results: pd.DataFrame
    #: The true class of each curve, or None if the table has no labels.
    labels: pd.Series | None
    compared_id: Any
    comparison: Comparison | None

    @classmethod
    def compute(
        cls,
        classifier: CurveClassifier,
        table: pd.DataFrame,
        label: str | None,
        compared_id: Any,
        method: str,
    ) -> CurveReport:
        """Classify the curves of `table`, and compare the one with `compared_id`, if any."""
        labels = classifier.labels(table, label) if label in table else None
        results, comparison = classifier.classify(table), None
        if compared_id is not None:
            comparison = classifier.compare(table, compared_id, method=method)  # type: ignore[arg-type]
        by_id = None if labels is None else pd.Series(labels, results.index)
        return cls(classifier, results, by_id, compared_id, comparison)

    def show_json(self) -> None:
        results = self.results
        content = {
            "curves": results.index.tolist(),
            "classes": self.classifier.classes_,
            "predictions": results["prediction"].tolist(),
            **self._compute_accuracy(),
            "probabilities": results.iloc[:, _LEADING_COLUMN_COUNT:].to_numpy(),
            **{name: results[name].tolist() for name in ("fit_pvalue", "fits_no_class")},
        }
        if self.comparison is not None:
            content["comparison"] = {"curve": self.compared_id, **self.comparison.to_dict()}
        shared.show_json(content, [*self.classifier.summary().notes, *self._get_notes()])

    def tabulate_curves(self) -> Summary:
        """Return a row for each of the first curves."""
        table = self.results.iloc[:, :_LEADING_COLUMN_COUNT].copy()
        if self.labels is not None:
            table.insert(0, "label", self.labels)
        title = "Predictions"
        if len(table) > _MAX_LISTED_CURVES:
            title += f" for the first {_MAX_LISTED_CURVES} curves (--json gives all)"
        return Summary("", tables={title: table.head(_MAX_LISTED_CURVES)})

    def summarize(self) -> list[Summary]:
        """Return the accuracy, followed by the comparison if there is one."""
        facts, metrics, codes = {}, self._compute_accuracy(), self._get_label_codes()
        if metrics:
            accuracy, (lower, upper) = metrics["accuracy"], metrics["accuracy_interval"]
            facts["Accuracy"] = (
                f"{accuracy:.3f} ({round(accuracy * len(codes))} of {len(codes)}; "
                f"95% interval {lower:.2f} to {upper:.2f})"
            )
        elif self.labels is not None:
            facts["Accuracy"] = "no curve has a label"
        if "log_loss" in metrics:
            uniform_loss = np.log(len(self.classifier.classes_))
            facts["Log loss"] = f"{metrics['log_loss']:.3f} (equal odds give {uniform_loss:.3f})"
        summaries = [Summary(f"{len(self.results):,} test curves", facts, notes=self._get_notes())]
        if self.comparison is not None:
            summary = self.comparison.summary()
            label = None if self.labels is None else self.labels[self.compared_id]
            true_class_fact = {} if pd.isna(label) else {"True class": str(label)}
            title = f"Curve {self.compared_id}: {summary.title.lower()}"
            summaries.append(
                replace(summary, title=title, facts={**true_class_fact, **summary.facts})
            )
        return summaries

    def _get_label_codes(self) -> Array:
        """Return the class index of each labelled curve, or -1 for a label that is no class."""
        labels = [] if self.labels is None else self.labels.dropna()
        return pd.Index(self.classifier.classes_).get_indexer(labels)

    def _compute_accuracy(self) -> dict[str, Any]:
        """Return the accuracy and its Wilson interval, and the log loss if it is defined."""
        codes = self._get_label_codes()
        if self.labels is None or not len(codes):
            return {}
        probabilities = self.results[self.labels.notna()].iloc[:, _LEADING_COLUMN_COUNT:].to_numpy()
        correct_count = int((probabilities.argmax(axis=1) == codes).sum())
        metrics: dict[str, Any] = {"accuracy": correct_count / len(codes)}
        if (codes >= 0).all():
            true_class_probabilities = probabilities[np.arange(len(codes)), codes]
            metrics["log_loss"] = -np.log(
                true_class_probabilities.clip(np.finfo(float).tiny)
            ).mean()
        interval = binomtest(correct_count, len(codes)).proportion_ci(method="wilson")
        return metrics | {"accuracy_interval": list(interval)}

    def _get_notes(self) -> list[str]:
        notes = []
        if unknown_count := int((self._get_label_codes() < 0).sum()):
            notes.append(f"{unknown_count} test curves have labels that no training curve has.")
        if outliers := self.results.index[self.results["fits_no_class"]].tolist():
            notes.append(f"Curves that fit no class well: {format_truncated_list(outliers, 20)}.")
        return notes
