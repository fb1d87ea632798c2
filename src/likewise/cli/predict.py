"""`likewise predict`."""

import re
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from likewise.cli import options as shared
from likewise.cli.files import TableReader, check_date_columns, find_saved_roles, with_file_options
from likewise.data.outputs import check_output_paths
from likewise.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

#: How a spreadsheet's formulas start. A signed number is not one.
_FORMULA_START = re.compile(r"(?![-+][\d.,]+([eE][-+]?\d+)?\Z)\s*[=+\-@]")


@with_file_options
def predict(
    saved: Annotated[Path, Argument(help="A file written by `likewise fit --save`.")],
    data: shared.Data,
    interval: Annotated[
        str | None, Option(help="confidence, for the mean, or prediction, for a new observation.")
    ] = None,
    level: shared.Level = 0.95,
    scale: Annotated[str | None, Option(help="response (default) or link.")] = None,
    above: Annotated[
        list[float] | None,
        Option(help="Give the chance of exceeding this value or time. May be repeated."),
    ] = None,
    quantile: Annotated[
        float | None, Option(help="Give this quantile of the response, as 0.5 for the median time.")
    ] = None,
    effects: Annotated[
        str | None, Option(help="For a mixed model: fitted (default), average or zero.")
    ] = None,
    trials: Annotated[str | None, Option(help="Binomial trials: a number or a column.")] = None,
    draws: Annotated[int | None, Option(help="Simulate a field this many times.")] = None,
    keep: Annotated[
        list[str] | None, Option(help="A column to copy to the output. May be repeated.")
    ] = None,
    json: shared.Json = False,
    seed: shared.Seed = 0,
    *,
    reader: TableReader,
) -> None:
    """Predict new rows from a saved fit. The output is CSV, one line for each row.

    \b
    Examples:
      likewise predict doses.fit new.csv --interval confidence --keep id > predictions.csv
      likewise predict leuk.fit patients.xlsx --above 52 --json
    """
    import pandas as pd

    from likewise.api.loading import load
    from likewise.data.tables import get_column
    from likewise.inference.fit import Fit

    check_output_paths({}, [saved, data])
    if not isinstance(fit := load(saved), Fit):
        raise DataError(f"{saved} holds a curve classifier. Use it with `likewise classify`.")
    file = reader.open(data)
    saved_table = pd.DataFrame() if fit.model.table is None else fit.model.table
    roles = find_saved_roles(saved_table)
    table = file.convert({trials: "number", **roles} if trials else roles)
    check_date_columns(table, saved_table)
    original_text = file.copy_columns(keep or [])
    copied_columns = [get_column(original_text, name) for name in keep or ()]
    options: dict[str, Any] = {"scale": scale, "quantile": quantile, "effects": effects}
    options["above"] = above[0] if above and len(above) == 1 else above or None
    options["trials"] = int(trials) if trials and trials.isdecimal() else trials
    options |= {"interval": interval, "level": level} if interval else {}
    options |= {"draws": draws, "seed": seed} if draws else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No maximum was found")  # It is among the notes.
        result = fit.predict(table, **{name: v for name, v in options.items() if v is not None})
    notes = result.attrs["notes"]
    frame = pd.concat([*copied_columns, result], axis=1)
    if json:
        content = {"predictions": frame.to_dict("records"), "status": fit.status, "notes": notes}
        shared.show_json(content, notes)
    else:
        _escape_spreadsheet_formulas(frame).to_csv(sys.stdout, index=False, lineterminator="\n")
        shared.show_notes(notes)


def _escape_spreadsheet_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Prefix an apostrophe to each cell that a spreadsheet would run as a formula."""

    def escape_cell(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell

    frame = frame.apply(
        lambda values: values.map(escape_cell) if values.dtype.kind == "O" else values
    )
    return frame.rename(columns=escape_cell)
