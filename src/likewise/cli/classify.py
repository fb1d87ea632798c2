"""`likewise classify`."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from likewise.cli import options as shared
from likewise.cli.files import TableReader, with_file_options
from likewise.cli.workers import Jobs, with_scheduler
from likewise.data.outputs import check_output_paths
from likewise.errors import DataError, ModelError, check_choice, format_unknown_name

if TYPE_CHECKING:
    import pandas as pd

    from likewise.models.applications.curves.classifier import CurveClassifier


@with_scheduler
@with_file_options
def classify(
    train: Annotated[str, Argument(help="A long table of labelled curves, or a saved classifier.")],
    test: Annotated[str, Argument(help="A long table of the curves to classify.")],
    id: Annotated[str | None, Option(help="The column that names curves. [default: curve]")] = None,
    time: Annotated[str | None, Option(help="The column of times. [default: time]")] = None,
    label: Annotated[str | None, Option(help="The column of classes.")] = None,
    coordinate: Annotated[
        list[str] | None,
        Option(help="A measured column; may be repeated. [default: all that change along a curve]"),
    ] = None,
    anchors: Annotated[
        int | None, Option(help="Inner points of a warp. [default: 7, or 0 for very small warps]")
    ] = None,
    ignore_duration: Annotated[
        bool, Option("--ignore-duration", help="Take no evidence from how long a curve lasts.")
    ] = False,
    compare: Annotated[
        str | None, Option(help="Show the full comparison of the test curve with this id.")
    ] = None,
    method: Annotated[str, Option(help="For --compare: auto, bridge or truncated.")] = "auto",
    save: Annotated[Path | None, Option(help="Save the trained classifier in this file.")] = None,
    plot: shared.Plot = None,
    jobs: Jobs = 1,
    json: shared.Json = False,
    seed: shared.Seed = 0,
    *,
    reader: TableReader,
) -> None:
    """Learn classes of curves from TRAIN, and classify those in TEST.

    A long table has a row for each point of each curve. If TEST has labels too, the accuracy is
    reported.

    \b
    Examples:
      likewise classify train.csv test.csv --id curve --time time --label person --save people.lw
      likewise classify people.lw new.csv --compare 51 --plot aligned.png
    """
    from likewise.cli.curve_report import CurveReport
    from likewise.data.formula.factors import respell_labels
    from likewise.data.tables import get_column
    from likewise.models.applications.curves.classifier import CurveClassifier

    check_choice("method", method, ["auto", "bridge", "truncated"])
    if method != "auto" and compare is None:
        raise ModelError("--method applies to the comparison of one curve. Add --compare ID.")
    shared.check_plot(plot)
    check_output_paths({"--save": save, "--plot": plot}, [train, test])
    options: dict[str, Any] = {"coordinates": coordinate, "anchors": anchors}
    options |= {"use_duration": False if ignore_duration else None}
    options = {name: value for name, value in options.items() if value is not None}
    saved = _load_saved_classifier(train)
    if saved and options:
        raise ModelError("--coordinate, --anchors and --ignore-duration apply only to training.")
    if not saved and label is None:
        raise ModelError("Name the column of classes with --label.")
    classifier = saved or CurveClassifier(**options)
    classifier.set_params(
        id=id or classifier.id, time=time or classifier.time, seed=seed, n_jobs=jobs
    )
    label = label or classifier.label_
    table = _read_curves(reader, test, classifier, label)
    ids = {str(name): name for name in get_column(table, classifier.id).unique().tolist()}
    if compare is not None and compare not in ids:
        raise DataError(format_unknown_name("curve", compare, ids))
    if not saved:
        classifier.fit(_read_curves(reader, train, classifier, label), label)
    if label in table:
        labels = table[label].dropna().unique().tolist()
        classes = respell_labels(labels, classifier.classes_.tolist())
        table[label] = table[label].astype(object).map(dict(zip(labels, classes, strict=True)))
    if save is not None:
        classifier.save(save)
    compared_id = None if compare is None else ids[compare]
    report = CurveReport.compute(classifier, table, label, compared_id, method)
    if json:
        report.show_json()
    else:
        shared.show_summaries([classifier.summary(), report.tabulate_curves(), *report.summarize()])
    if plot is not None:
        shared.save_plot(classifier.plot(table, report.results["prediction"].to_dict()), plot)


def _read_curves(
    reader: TableReader, source: str, classifier: CurveClassifier, label: str | None
) -> pd.DataFrame:
    """Read a long table, in which every column but the id and the label may be a measurement."""
    label_columns = [classifier.id] if label is None else [classifier.id, label]
    return reader.open(source).convert(dict.fromkeys(label_columns, "label"), "number")


def _load_saved_classifier(path: str) -> CurveClassifier | None:
    """Return the classifier saved at `path`, or None for a table. A workbook is also a zip file."""
    from likewise.api.loading import load
    from likewise.data.files import WORKBOOK_SUFFIXES
    from likewise.models.applications.curves.classifier import CurveClassifier

    if Path(path).suffix.lower() in WORKBOOK_SUFFIXES or not zipfile.is_zipfile(path):
        return None
    if not isinstance(classifier := load(path), CurveClassifier):
        raise DataError(f"{path} holds a fit. Use it with `likewise predict`.")
    return classifier
