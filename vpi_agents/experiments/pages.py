"""Self-contained HTML pages. All text is escaped."""

import base64
import io
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .run_directories import write_text

PLOT_COLORS = ("#0072B2", "#009E73", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#999933")
NO_MATHTEXT_RC_PARAMS: Any = {"text.parse_math": False}  # a name may contain a dollar sign
STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 2em auto; padding: 0 1em }
.grid { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .35em .7em; border-bottom: 1px solid #ddd }
thead th { border-bottom: 2px solid #888 } tbody th { text-align: left; font-weight: normal }
img { width: 100% } h2 { margin-top: 2em }
pre { white-space: pre-wrap } .lead { font-size: 19px } .note { color: #555; font-size: 13px } .failed { color: #a00 }
"""


def write_page(path: Path, title: str, body: Iterable[str]) -> None:
    """Write a page to `path`, with `title` as its heading and the HTML fragments of `body` below."""
    head = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"{render_element('title', title)}<style>{STYLESHEET}</style></head><body>"
    )
    write_text(path, "\n".join([head, render_element("h1", title), *body, "</body></html>\n"]))


def render_element(tag: str, text: str, css_class: str = "") -> str:
    """Return a `tag` element that contains the escaped `text`, with `css_class` if one is given."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def render_table(table: pd.DataFrame) -> str:
    """Return `table` as HTML, in a container that scrolls horizontally."""
    return f'<div class="grid">{table.to_html(border=0, justify="right")}</div>'


def render_figure(figure: Figure, alt_text: str) -> str:
    """Return an img element with `alt_text` that embeds `figure` as a PNG."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    return f'<img alt="{escape(alt_text)}" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
