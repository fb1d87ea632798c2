"""`likewise fit`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from typer import Argument, Option

from likewise.cli import options as shared
from likewise.cli.files import TableReader, list_input_paths, read_model_data, with_file_options
from likewise.cli.workers import Jobs, with_scheduler
from likewise.data.outputs import check_output_paths


@with_scheduler
@with_file_options
@shared.with_model_options
def fit(
    data: shared.Data,
    formula: Annotated[str, Argument(help='Such as "y ~ x + (1 | group)".')],
    interval: Annotated[
        str | None,
        Option(
            "--interval",
            "--ci",
            help="The method of intervals and tests: auto (the default, which corrects for few "
            "rows or groups), profile, wald, score, rstar, bootstrap, bartlett, exact, adjusted, "
            "satterthwaite or kenward-roger.",
        ),
    ] = None,
    level: shared.Level = 0.95,
    test: Annotated[
        list[str] | None, Option(help='A term, or values such as "a=0, b=1". May be repeated.')
    ] = None,
    anova: Annotated[bool, Option("--anova", help="Test each term.")] = False,
    check: Annotated[
        bool, Option("--check", help="Check the residuals, the counts or proportional hazards.")
    ] = False,
    means: Annotated[
        list[str] | None, Option(help="A factor whose marginal means to compare. May be repeated.")
    ] = None,
    robust: Annotated[bool, Option("--robust", help="Use sandwich errors.")] = False,
    cluster: Annotated[str | None, Option(help="Use sandwich errors by this column.")] = None,
    save: Annotated[
        Path | None, Option(help="Save the fit, with its rows of data, for `likewise predict`.")
    ] = None,
    plot: shared.Plot = None,
    plot_kind: Annotated[
        str | None, Option(help="Which plot, such as residuals, estimates, latent or variogram.")
    ] = None,
    profile: Annotated[
        list[str] | None, Option(help="Plot the profile of this parameter, or of two.")
    ] = None,
    report: shared.Report = None,
    jobs: Jobs = 1,
    json: shared.Json = False,
    seed: shared.Seed = 0,
    *,
    reader: TableReader,
    **options: Any,
) -> None:
    """Fit a model by maximum likelihood.

    \b
    Examples:
      likewise fit trial.csv "cured ~ treatment * time + (1 | patient)" --family binomial
      likewise fit claims.xlsx "n ~ region + offset(log(years))" --family poisson --test region
      likewise fit leuk.csv "time ~ ag + log10(wbc)" --family weibull --interval rstar
      likewise fit poll.csv "ill ~ age" --family binomial --strata area --psu psu --weights w
      likewise fit doses.csv "y ~ bs(dose, df=4)" --save doses.fit --plot residuals.png --json
    """
    from likewise.api import fitting
    from likewise.errors import ModelError
    from likewise.inference.methods import Method
    from likewise.report.summary import Summary

    if (profile or plot_kind) and plot is None:
        raise ModelError("--profile and --plot-kind need --plot FILE to draw in.")
    shared.check_plot(plot, report)
    outputs = {"--save": save, "--report": report, "--plot": plot}
    check_output_paths(outputs, [data, *list_input_paths(options)])
    table = read_model_data(reader, data, [formula], options, [cluster] if cluster else [])
    source = shared.apply_design_options(table, options, seed, jobs)
    result = fitting.fit(formula, source, seed=seed, **options)
    if robust or cluster:
        result = result.robust(None if cluster is None else shared.collect_column(table, cluster))
    if save is not None:
        result.save(save)
        shared.show_notes([f"{save} holds rows of the data. Share it only as you would the data."])
    run_options: dict[str, Any] = {"seed": seed, "n_jobs": jobs}
    method = cast(Method, interval or "auto")
    tests = [result.test(_parse_hypothesis(text), method, **run_options) for text in test or ()]
    terms = result.anova(method, **run_options) if anova else None
    means_method: Literal["auto", "wald"] = "auto" if method == "auto" else "wald"
    marginal_means = result.means(*means, level=level, method=means_method) if means else None
    checks = result.check(seed) if check else None
    if json:
        content = result.to_dict()
        if interval:
            intervals = result.confint(None, level, method, **run_options)
            content |= {"interval": interval, "level": level, "intervals": intervals}
        if tests:
            content["tests"] = [test_result.to_dict() for test_result in tests]
        if terms is not None:
            content["anova"] = terms
        if marginal_means is not None:
            content |= {
                "means": marginal_means.table,
                "contrasts": marginal_means.contrasts().table,
            }
        if checks is not None:
            content["checks"] = checks.tables
        shared.show_json(content, result.notes)
    else:
        summaries = [result.summary(method, level, **run_options)]
        summaries += [test_result.summary() for test_result in tests]
        if terms is not None:
            summaries.append(Summary("Each term, given the others", tables={"": terms}))
        if marginal_means is not None:
            summaries += [marginal_means.summary(), marginal_means.contrasts().summary()]
        if checks is not None:
            summaries.append(checks.summary())
        shared.show_summaries(summaries)
    if report is not None:
        result.report(report, method, level, **run_options)
    if plot is not None:
        figure = result.profile(*profile, n_jobs=jobs).plot() if profile else result.plot(plot_kind)
        shared.save_plot(figure, plot)


def _parse_hypothesis(text: str) -> str | dict[str, float]:
    return shared.parse_named_values([text]) if re.search(r"=[^=()\[\]]*$", text) else text
