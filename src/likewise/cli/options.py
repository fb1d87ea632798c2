"""The options and the output that the commands share."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from likewise.cli.files import split_column_names
from likewise.cli.signatures import OptionTable, add_options
from likewise.data.outputs import open_output
from likewise.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from likewise.report.summary import Summary

Data = Annotated[
    str,
    Argument(
        help="A CSV, TSV, Parquet, Excel or Stata file, a directory of Parquet files, or - for "
        "standard input."
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Seed = Annotated[int, Option(help="The seed of anything random.", min=0)]
Level = Annotated[float, Option(help="The coverage of intervals.")]
Plot = Annotated[Path | None, Option(help="Draw a plot in this PNG, PDF or SVG file.")]
Report = Annotated[Path | None, Option(help="Write the result and its plots to this HTML file.")]

#: Those that are given go to `likewise.model` under the same name.
_MODEL_OPTIONS: OptionTable = {
    "family": (
        str,
        "gaussian (default), binomial, poisson, negative_binomial, gamma, beta, student_t, "
        "ordinal, weibull or cox.",
    ),
    "link": (str, "Such as logit, probit, cloglog, log or identity."),
    "method": (
        str,
        "auto, exact, laplace, quadrature, monte-carlo, ep, ep-corrected, vecchia, tapered, "
        "pairwise or empirical.",
    ),
    "zero_inflation": (str, 'A formula for the chance of a structural zero, such as "~ 1".'),
    "hurdle": (str, "A formula for the chance of a zero, with the rest truncated."),
    "dispersion": (str, "A formula for the log of sigma, theta, shape or phi."),
    "parameterisation": (str, "For weibull: ph (default) or aft."),
    "frequency_weights": (str, "The column that counts identical rows."),
    "precision_weights": (str, "The column of inverse variances, or of binomial trials."),
    "fixed": (list[str], "NAME=VALUE: hold a parameter at a value. May be repeated."),
    "start": (list[str], "NAME=VALUE: a starting value. May be repeated."),
    "keep_zero_trials": (bool, "Count binomial rows with no trials as observations."),
    "reml": (bool, "Estimate the variances of a Gaussian model by REML."),
    "frailty": (str, "The distribution of a survival model's group effect: gamma or lognormal."),
    "truncated": (bool, "Whether a frailty's groups were seen only if all survived to entry."),
    "ties": (str, "For cox: efron (default) or breslow."),
    "timefix": (bool, "For cox: whether times that differ only by rounding are tied (default)."),
    "reference": (str, "For cox: what hazards are relative to: auto (default), zero or mean."),
    "nugget": (bool, "Whether a Gaussian field has independent noise."),
    "neighbours": (int, "How many neighbours the Vecchia likelihood conditions on."),
    "ordering": (str, "The order of the sites in the Vecchia likelihood."),
    "graph": (str, "A table with two columns: the pairs of sites that are neighbours."),
    "variability": (str, "How a composite likelihood's variance of the score is found."),
    "window": (float, "The width of the windows of --variability windows."),
    "cutoff": (str, "The greatest distance in a pairwise or tapered likelihood, or DISTANCE,LAG."),
    "known_means": (list[str], "COLUMN=VALUE: a population mean, for --method empirical."),
    "adjusted": (bool, "Use the adjusted empirical likelihood, which is finite everywhere."),
    "residual_df": (float, "Under a design: the degrees of freedom of tests and intervals."),
}
#: If any is given, the data are a survey. Most go to `likewise.Design` under the same name.
_DESIGN_OPTIONS: OptionTable = {
    "strata": (list[str], "Survey: the column of strata. Repeat it for later stages."),
    "psu": (list[str], "Survey: the column of clusters. Repeat it for later stages."),
    "weights": (list[str], "Survey: the column of sampling weights, or one for each stage."),
    "probabilities": (list[str], "Survey: the column of inclusion probabilities, or one a stage."),
    "response_probabilities": (str, "Survey: the column of probabilities of responding."),
    "fpc": (list[str], "Survey: the column of population sizes. Repeat it for later stages."),
    "lonely_psu": (str, "For a stratum with one PSU: certainty, adjust or average."),
    "replicates": (
        str,
        "Survey: jackknife, brr, fay or bootstrap; or how the names of replicate weights start.",
    ),
    "replicate_type": (str, "Of supplied replicates: jackknife, brr, fay, bootstrap or sdr."),
    "scale": (float, "Of supplied replicates: the factor on their squared deviations."),
    "fay": (float, "The coefficient of Fay's replicates."),
    "centre": (str, "What replicates deviate from: mean (default) or estimate."),
    "n_replicates": (int, "How many bootstrap replicates to make (default 500)."),
    "totals": (str, "Survey: a table to calibrate to, with columns variable, level and total."),
    "calibration": (str, "How to meet --totals: linear (default) or raking."),
    "domain": (str, 'Survey: the part of the population to study, such as "age >= 20".'),
}
_ALL_OPTIONS = {**_MODEL_OPTIONS, **_DESIGN_OPTIONS}


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `**options` as the options of a model, and pass on those that are given."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        specified = {name: arguments.pop(name) for name in _ALL_OPTIONS}
        for name in ("fixed", "start", "known_means"):
            specified[name] = parse_named_values(specified[name]) if specified[name] else None
        if specified["cutoff"] is not None:
            specified["cutoff"] = _parse_numbers(specified["cutoff"])
        command(**arguments, **{name: v for name, v in specified.items() if v is not None})

    return add_options(run, "options", _ALL_OPTIONS)


def collect_column(table: Any, name: str) -> pd.Series:
    """Return the column `name` in memory, indexed from zero."""
    from likewise.data.tables import as_frame, select_columns

    return as_frame(select_columns(table, [name])).iloc[:, 0].reset_index(drop=True)


def apply_design_options(table: Any, options: dict[str, Any], seed: int, jobs: int = 1) -> Any:
    """Pop any design options from `options`, and return a `Design`, or else `table`."""
    specified = {name: options.pop(name) for name in _DESIGN_OPTIONS if name in options}
    if not specified:
        return table
    from likewise.api.surveys import Design

    totals, method, domain = (
        specified.pop(name, None) for name in ("totals", "calibration", "domain")
    )
    if method and totals is None:
        raise ModelError("--calibration needs --totals FILE.")
    for name, values in specified.items():
        if isinstance(values, list):
            specified[name] = split_column_names(values, table.columns)
    design = Design(table, seed=seed, n_jobs=jobs, **specified)
    if totals is not None:
        design = design.calibrate(totals, method)
    return design.subset(domain) if domain else design


def _parse_numbers(text: str) -> float | tuple[float, ...]:
    try:
        values = tuple(map(float, text.split(",")))
    except ValueError:
        raise ModelError(f"Write a number, or numbers such as 400,3, not {text!r}.") from None
    return values if len(values) > 1 else values[0]


def parse_named_values(texts: Iterable[str]) -> dict[str, float]:
    """Parse texts such as "a=1, b=2". A name may contain commas inside parentheses."""
    values = {}
    for pair in (pair for text in texts for pair in re.split(r",(?![^()\[\]]*[)\]])", text)):
        name, _, value = pair.rpartition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise ModelError(f"Write NAME=NUMBER, such as df=4, not {pair!r}.") from None
    return values


def show_summaries(summaries: Iterable[Summary]) -> None:
    """Print `summaries` to standard output, and their notes to standard error."""
    summaries = list(summaries)
    print("\n\n".join(replace(summary, notes=()).to_text() for summary in summaries), flush=True)
    show_notes(note for summary in summaries for note in summary.notes)


def show_json(content: Mapping[str, Any], notes: Iterable[str] = ()) -> None:
    """Print `content` as JSON to standard output, and `notes` to standard error."""
    from likewise.report.summary import to_json

    print(to_json(content), flush=True)
    show_notes(notes)


def show_notes(notes: Iterable[str]) -> None:
    """Print each distinct note to standard error."""
    from likewise.report.summary import Summary

    if text := Summary("", notes=list(dict.fromkeys(notes))).to_text().strip():
        print(text, file=sys.stderr)


def check_plot(path: Path | None, report: Path | None = None) -> None:
    """Validate the extension of `path` before any work, and select a headless backend."""
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ModelError(f"A plot's file must end in .png, .pdf or .svg, unlike {path}.")
    if path or report:
        import matplotlib

        matplotlib.use("Agg")


def save_plot(figure: Figure, path: Path) -> None:
    """Write `figure` in the format that the extension of `path` names."""
    with open_output(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
