"""The summary of a result, rendered as text in a terminal and as HTML in a notebook."""

import json
import math
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

_MAX_ROWS = 250
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class Summary:
    """A title, labelled values (`facts`), tables and notes."""

    title: str
    facts: Mapping[str, object] = field(default_factory=dict)
    #: Tables by caption. A caption may be empty.
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        parts = [self.title + "\n" + _align_columns(self._format_facts(), left=2)]
        for caption, frame in self.tables.items():
            parts.append(
                f"{caption}\n{_align_columns(_format_cells(frame), left=frame.index.nlevels)}"
            )
        parts.append("\n".join(_wrap_note(n) for n in self.notes))
        return _CONTROL_CHARACTERS.sub(" ", "\n\n".join(part.strip("\n") for part in parts if part))

    def to_html(self) -> str:
        parts = [f"<p><strong>{escape(self.title)}</strong></p>"] if self.title else []
        parts += [_render_html_table(self._format_facts(), "")] if self.facts else []
        for caption, frame in self.tables.items():
            header, *rows = _format_cells(frame)
            cells = "".join(f"<th>{escape(cell)}</th>" for cell in header)
            head = f"<caption>{escape(caption)}</caption><thead><tr>{cells}</tr></thead>"
            parts.append(_render_html_table(rows, head))
        parts += [f"<p>{escape(note)}</p>" for note in self.notes]
        # These classes stop a notebook from reading a user's dollar signs as mathematics.
        return f'<div class="likewise tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _format_facts(self) -> list[list[str]]:
        return [[label, format_value(value, 7)] for label, value in self.facts.items()]

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()


class Reportable(ABC):
    """A result that prints, and renders in a notebook, as its summary."""

    @abstractmethod
    def summary(self) -> Summary: ...

    def __repr__(self) -> str:
        return self.summary().to_text()

    def _repr_html_(self) -> str:
        return self.summary().to_html()

    def report(self, path: str | PathLike[str]) -> None:
        """Write the summary, and the plot if there is one, as a self-contained HTML page."""
        from likewise.report.page import write_page

        summary, plot = self.summary(), getattr(self, "plot", None)
        sections = {"Results": [replace(summary, title="")], "Plot": [plot()] if plot else []}
        write_page(path, summary.title, sections)


def format_value(value: object, digits: int = 4) -> str:
    """Format a cell: a float to `digits` significant figures, NaN as "-" and None as ""."""
    if not isinstance(value, float | np.floating):
        return "" if value is None else str(value)
    value = float(value)
    if math.isnan(value):
        return "-"
    if value == 0 or math.isinf(value):
        return f"{value + 0.0:g}"
    if not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{min(digits, 4) - 1}e}"
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def to_json(content: object) -> str:
    """Serialise `content` as strict JSON.

    NaN becomes null, and infinities become the strings "Infinity" and "-Infinity".
    """
    return json.dumps(_to_json_value(content), indent=2, ensure_ascii=False, allow_nan=False)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return _to_json_value(
            value.to_dict("index") if value.index.is_unique else value.to_dict("records")
        )
    if isinstance(value, Mapping | pd.Series):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, str | int | float | None) else str(value)


def _wrap_note(note: str) -> str:
    return textwrap.fill(note, 88, subsequent_indent="  ", break_on_hyphens=False)


def _format_cells(frame: pd.DataFrame) -> list[list[str]]:
    rows = [[format_value(label) for label in (*frame.index.names, *frame.columns)]]
    for key, *values in frame.head(_MAX_ROWS).itertuples():
        keys = key if frame.index.nlevels > 1 else (key,)
        rows.append([format_value(cell) for cell in (*keys, *values)])
    if len(frame) > _MAX_ROWS:
        rows.append([f"({len(frame) - _MAX_ROWS} more rows)"] + [""] * (len(rows[0]) - 1))
    return rows


def _align_columns(rows: list[list[str]], left: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if i < left else str.rjust for i in range(len(widths))]
    lines = ("  ".join(p(c, w) for p, c, w in zip(pads, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _render_html_table(rows: list[list[str]], head: str) -> str:
    body = "".join(
        f'<tr><th style="text-align:left">{escape(label)}</th>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        + "</tr>"
        for label, *cells in rows
    )
    return f"<table>{head}<tbody>{body}</tbody></table>"
