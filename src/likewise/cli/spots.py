"""`likewise spots`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Argument, Option

from likewise.cli import options as shared
from likewise.cli.workers import Jobs, with_scheduler


@with_scheduler
def spots(
    image: Annotated[Path, Argument(help="A TIFF or .npy file with one grey frame or a stack.")],
    width: Annotated[
        float | None, Option(help="S in exp(-d^2 / S^2), in pixels. By default it is estimated.")
    ] = None,
    count: Annotated[int | None, Option(help="The number of spots, if it is known.")] = None,
    background: Annotated[str, Option(help="even or quadratic; auto tests which.")] = "auto",
    criterion: Annotated[str, Option(help="How to count: test, bic or aic.")] = "test",
    alpha: Annotated[float, Option(help="The chance of a false spot in a frame.")] = 0.01,
    gain: Annotated[float, Option(help="The camera's units for one photon.")] = 1.0,
    offset: Annotated[float, Option(help="The camera's reading in the dark.")] = 0.0,
    saturation: Annotated[
        float | None,
        Option(
            help="The reading at which a pixel is censored. By default the maximum of an integer "
            "type; inf for none."
        ),
    ] = None,
    max_step: Annotated[
        float | None, Option(help="The farthest move between frames. By default three widths.")
    ] = None,
    gap: Annotated[int, Option(help="For how many frames a tracked spot may be missing.")] = 1,
    interval: Annotated[
        str, Option("--interval", "--ci", help="rstar, profile, wald, bootstrap or none.")
    ] = "rstar",
    level: shared.Level = 0.95,
    output: Annotated[Path | None, Option(help="Write a row for each spot to this CSV.")] = None,
    plot: shared.Plot = None,
    jobs: Jobs = 1,
    json: shared.Json = False,
    seed: shared.Seed = 0,
) -> None:
    """Find, count and follow fluorescent spots.

    \b
    Examples:
      likewise spots cell.tif --plot fit.png
      likewise spots movie.tif --gain 2.2 --offset 100 --width 1.8 --output tracks.csv
    """
    from likewise.data.outputs import check_output_paths, open_output
    from likewise.errors import check_choice
    from likewise.models.applications.microscopy.detection import INTERVAL_METHODS, find_spots
    from likewise.numerics.reference_distributions import compute_critical_value

    check_choice("interval", interval, (*INTERVAL_METHODS, "none"))
    compute_critical_value(level)
    shared.check_plot(plot)
    check_output_paths({"--output": output, "--plot": plot}, [image])
    result = find_spots(
        image,
        width=width,
        count=count,
        background=cast(Literal["auto", "even", "quadratic"], background),
        criterion=cast(Literal["test", "bic", "aic"], criterion),
        alpha=alpha,
        gain=gain,
        offset=offset,
        saturation=saturation,
        max_step=max_step,
        gap=gap,
        seed=seed,
        n_jobs=jobs,
    )
    table, summary = result.table, result.summary()
    if interval != "none" and len(table):
        intervals = result.confint(level, interval, seed, jobs)
        summary = replace(
            summary, tables={**summary.tables, f"{100 * level:g}% intervals": intervals}
        )
        wide = intervals.drop(columns="estimate").unstack(sort=False)
        table = table.join(wide.set_axis([f"{name}_{end}" for end, name in wide], axis=1))
    if json:
        tables = {"frames": result.frames, "spots": table, "comparisons": result.comparisons}
        content = {
            name: result_table.reset_index().to_dict("records")
            for name, result_table in tables.items()
        }
        shared.show_json({**content, "notes": result.notes}, result.notes)
    else:
        shared.show_summaries([summary])
    if output is not None:
        with open_output(output) as file:
            table.to_csv(file, encoding="utf-8")
    if plot is not None:
        shared.save_plot(result.plot("image" if len(result.fits) == 1 else "tracks"), plot)
