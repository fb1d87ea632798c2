"""The file options of the commands, and the roles that a command gives to a file's columns."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from likewise.cli.signatures import OptionTable, add_options
from likewise.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

    from likewise.data.files import TableFile
    from likewise.data.readers.cells import ReadOptions
    from likewise.data.readers.conversion import Role

#: The fields of `ReadOptions`.
_FILE_OPTIONS: OptionTable = {
    "sheet": (str, "The sheet of a workbook, if not the first."),
    "decimal": (str, "The decimal mark, . or , if the file leaves doubt."),
    "encoding": (str, "The encoding of a text file, if not UTF-8."),
    "delimiter": (str, "The delimiter of a text file: a character, tab or space."),
    "missing": (list[str], "A further marker of missing values, such as -99. May be repeated."),
    "not_missing": (list[str], "A marker, such as NA, that is a real value. May be repeated."),
    "header_row": (int, "The number of the row that names the columns, from 1."),
    "data_rows": (str, "FIRST:LAST: the rows that hold data, such as 3:62 or 3:."),
}
_SIDE_FORMULA_OPTIONS = ("dispersion", "zero_inflation", "hurdle")
_LABEL_OPTIONS = ("strata", "psu")
_NUMBER_OPTIONS = (
    *("frequency_weights", "precision_weights", "known_means"),
    *("weights", "probabilities", "response_probabilities", "fpc"),
)


class TableReader:
    """Opens a command's input files with its file options."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.header_hints: list[str] = []

    def open(self, source: str) -> TableFile:
        """Read a table of observations."""
        return self._open(source, self.options)

    def open_auxiliary(self, source: str) -> TableFile:
        """Read a graph or totals, which share the data's notation but not their layout."""
        from likewise.data.readers.cells import ReadOptions

        options = ReadOptions(decimal=self.options.decimal, encoding=self.options.encoding)
        return self._open(source, options)

    def _open(self, source: str, options: ReadOptions) -> TableFile:
        from likewise.data.files import TableFile

        file = TableFile(source, options)
        if file.cells.header_hint:
            self.header_hints.append(f"In {file.name}, {file.cells.header_hint}.")
        return file


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `reader` parameter as the file options."""

    @wraps(command)
    def run(**arguments: object) -> None:
        from likewise.data.readers.cells import ReadOptions
        from likewise.data.tables import UnknownColumnError

        value: dict[str, Any] = {name: arguments.pop(name) for name in _FILE_OPTIONS}
        reader = TableReader(ReadOptions(**{k: v for k, v in value.items() if v is not None}))
        try:
            command(reader=reader, **arguments)
        except UnknownColumnError as error:
            raise DataError(" ".join([str(error), *reader.header_hints])) from None

    return add_options(run, "reader", _FILE_OPTIONS)


def read_model_data(
    reader: TableReader,
    source: str,
    formulas: Iterable[str],
    options: dict[str, Any],
    label_columns: Iterable[str] = (),
) -> pd.DataFrame:
    """Return the table typed for the formulas and options; a Dask frame for a large directory.

    In `options`, the paths of `graph` and `totals` are replaced by their content.
    """
    from likewise.data.files import check_typed_format_options
    from likewise.data.partitions import sources

    if "graph" in options:
        options["graph"] = reader.open_auxiliary(options["graph"]).convert(
            {}, "label", check_rows=False
        )
    if "totals" in options:
        options["totals"] = _read_totals(reader.open_auxiliary(options["totals"]))
    if sources.is_partitioned(source) and sources.is_large(
        frame := sources.open_partitioned_table(source)
    ):
        check_typed_format_options(reader.options)
        return frame
    file = reader.open(source)
    roles = _find_roles(file.columns, formulas, options, label_columns)
    table = file.convert(roles, "number" if "replicates" in options else "text")
    if "totals" in options:
        options["totals"] = _match_total_levels(options["totals"], table)
    return table


def find_saved_roles(table: pd.DataFrame) -> dict[str, Role]:
    """Return the roles that read new rows in the types of the saved `table`."""
    from likewise.data.formula.factors import is_text

    roles: dict[str, Role] = {}
    for name, values in table.items():
        levels = values.cat.categories.to_series() if values.dtype == "category" else values
        roles[str(name)] = "text" if is_text(levels) else "number"
    return roles


def check_date_columns(table: pd.DataFrame, saved: pd.DataFrame) -> None:
    """Refuse numbers in place of the `saved` dates, or the reverse: their origin is not known."""
    for name in saved.columns.intersection(table.columns.drop_duplicates(keep=False)):
        kinds = {saved[name].dtype.kind, table[name].dtype.kind}
        if "M" in kinds and kinds & {"i", "f"} and table[name].notna().any():
            expected = "dates such as 2024-01-31" if saved[name].dtype.kind == "M" else "numbers"
            raise DataError(
                f"The column {name!r} has {table[name].dropna().iloc[0]}, but the fit used "
                f"{expected}. Write the column in that form."
            )


def split_column_names(values: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return the names in repeated options, each of which is a column or a list such as a,b."""
    valid_names = set(columns)
    return [
        name for value in values for name in ([value] if value in valid_names else value.split(","))
    ]


def list_input_paths(options: Mapping[str, Any]) -> list[str | Path]:
    """Return the files that the options of a model name."""
    return [options[name] for name in ("graph", "totals") if name in options]


def _find_roles(
    columns: list[str],
    formulas: Iterable[str],
    options: Mapping[str, Any],
    label_columns: Iterable[str],
) -> dict[str, Role]:
    from likewise.data.formula.expressions import Expression
    from likewise.data.formula.parser import parse_formula, parse_terms
    from likewise.data.formula.roles import ColumnUses

    uses = ColumnUses(labels=set(label_columns))
    for text in formulas:
        uses.add_formula(parse_formula(text, columns), "graph" in options)
    for option in _SIDE_FORMULA_OPTIONS:
        uses.add_formula(parse_terms(option, options.get(option), columns))
    if "domain" in options:
        uses.add_expressions([Expression.parse(options["domain"], columns)])
    for option_names, names in ((_LABEL_OPTIONS, uses.labels), (_NUMBER_OPTIONS, uses.terms)):
        for value in filter(None, map(options.get, option_names)):
            names.update(split_column_names([value] if isinstance(value, str) else value, columns))
    for name, total in options.get("totals", {}).items():
        (uses.labels if isinstance(total, dict) else uses.terms).add(name)
    roles: dict[str, Role] = dict.fromkeys(uses.terms, "term")
    for name in uses.labels:
        roles[name] = "label_and_term" if name in uses.terms else "label"
    return roles


def _read_totals(file: TableFile) -> dict[str, Any]:
    """Return the calibration totals in `file`. A row with no level is a numeric column's total."""
    from likewise.data.tables import get_column

    table = file.convert({"variable": "text", "level": "text", "total": "number"}, check_rows=False)
    variables, levels, values = (get_column(table, name) for name in ("variable", "level", "total"))
    totals = {}
    for name, rows in variables.groupby(variables, sort=False).indices.items():
        counts = dict(zip(levels.iloc[rows], values.iloc[rows], strict=True))
        totals[name] = values.iloc[rows[0]] if levels.iloc[rows].isna().all() else counts
    return totals


def _match_total_levels(totals: Mapping[str, Any], table: pd.DataFrame) -> dict[str, Any]:
    """Spell the levels of `totals` as the data do, which matters where these are numbers."""
    from likewise.data.formula.factors import respell_labels
    from likewise.data.tables import get_column

    matched = dict(totals)
    for name, counts in totals.items():
        if isinstance(counts, dict):
            valid_names = get_column(table, name).dropna().unique().tolist()
            matched[name] = dict(
                zip(respell_labels(counts, valid_names), counts.values(), strict=True)
            )
    return matched
