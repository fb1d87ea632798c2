"""A self-contained HTML page with embedded images and no scripts."""

import io
from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from os import PathLike
from typing import Protocol

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from likewise.data.outputs import open_output

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; max-width: 62rem;
       margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.35rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin-top: 2rem; border-bottom: 1px solid #ccc }
section { overflow-x: auto }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
caption { text-align: left; color: #555; padding-bottom: .3rem; white-space: nowrap }
th, td { padding: .15rem .9rem .15rem 0; vertical-align: top }
thead th, thead ~ tbody td { text-align: right }
thead th:first-child { text-align: left }
thead { border-bottom: 1px solid #999 }
img { max-width: 100%; vertical-align: top; margin: .4rem .8rem .4rem 0 }
"""
_DPI = 144


class SupportsHtml(Protocol):
    """An object that renders itself as an escaped HTML fragment."""

    def _repr_html_(self) -> str: ...


def write_page(
    path: str | PathLike[str], title: str, sections: Mapping[str, Iterable[SupportsHtml | Figure]]
) -> None:
    """Write `sections`, keyed by heading, to `path`. Omit empty ones and close each figure."""
    body = ""
    for heading, parts in sections.items():
        if content := "".join(map(_render_html, parts)):
            body += f"<h2>{escape(heading)}</h2><section>{content}</section>"
    page = (
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>{body}</body></html>\n"
    )
    with open_output(path) as file:
        file.write(page.encode(errors="replace"))


def _render_html(part: SupportsHtml | Figure) -> str:
    if not isinstance(part, Figure):
        return part._repr_html_()
    image = io.BytesIO()
    part.savefig(image, format="png", dpi=_DPI)
    plt.close(part)
    labels = (text for axes in part.axes for text in (axes.get_ylabel(), axes.get_xlabel()))
    alt_text = escape(", ".join(dict.fromkeys(filter(None, labels))))
    source = f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"
    return f'<img src="{source}" width="{80 * part.get_figwidth():.0f}" alt="Plot: {alt_text}">'
