"""`likewise compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from likewise.cli import options as shared
from likewise.cli.files import TableReader, list_input_paths, read_model_data, with_file_options
from likewise.cli.workers import Jobs, with_scheduler
from likewise.data.outputs import check_output_paths
from likewise.errors import ModelError


@with_scheduler
@with_file_options
@shared.with_model_options
def compare(
    data: shared.Data,
    formulas: Annotated[list[str], Argument(help="Two or more formulas for one response.")],
    criterion: Annotated[str, Option(help="What ranks the fits: aic, bic or loglik.")] = "aic",
    common_rows: Annotated[
        bool, Option("--common-rows", help="Use only the rows that every formula can use.")
    ] = False,
    plot: shared.Plot = None,
    report: shared.Report = None,
    jobs: Jobs = 1,
    json: shared.Json = False,
    seed: shared.Seed = 0,
    *,
    reader: TableReader,
    **options: Any,
) -> None:
    """Rank models, with likelihood ratio tests where they are nested.

    \b
    Examples:
      likewise compare sleep.csv "y ~ day + (1 | id)" "y ~ day + (day | id)"
      likewise compare trial.csv "cured ~ 1" "cured ~ dose" --family binomial --criterion bic
    """
    from likewise.api import comparing, fitting
    from likewise.numerics.parallel import parallel_map

    if len(set(formulas)) < 2:
        raise ModelError("Give at least two different formulas to compare.")
    shared.check_plot(plot, report)
    check_output_paths({"--report": report, "--plot": plot}, [data, *list_input_paths(options)])
    table = shared.apply_design_options(
        read_model_data(reader, data, formulas, options), options, seed
    )
    fit = partial(fitting.fit, data=table, seed=seed, **options)
    workers = 1 if Path(data).is_dir() else jobs
    fits = dict(zip(formulas, parallel_map(fit, formulas, workers), strict=True))
    result = comparing.compare(fits, criterion=criterion, common_rows=common_rows, seed=seed)
    if json:
        shared.show_json(result.to_dict(), result.notes)
    else:
        shared.show_summaries([result.summary()])
    if report is not None:
        result.report(report)
    if plot is not None:
        shared.save_plot(result.plot(), plot)
