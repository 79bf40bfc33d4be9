"""Render results in a notebook. This is the only code that writes HTML; it escapes all text."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxdev.arrays import Array, is_traced
from jaxdev.configuration import wrap_public_methods

_MAX_ROWS = 30
_ALIGN_LEFT = ' style="text-align: left"'


def truncate_text(text: str, width: int = 80) -> str:
    """`text` on one line of at most `width` characters."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 3]}..."


def compute_percentiles(values: Mapping[str, Array], level: float = 0.95) -> dict[str, Array]:
    """A batch's summary columns: three percentiles of the finite `values` under each name."""
    finite = (np.asarray(a, float)[np.isfinite(a)] for a in values.values())
    low, high = 50 - 50 * level, 50 + 50 * level
    rows: Array = [np.percentile(a, [low, 50, high]) if len(a) else [np.nan] * 3 for a in finite]
    headers = f"{low:g}%", "median", f"{high:g}%"
    return dict(zip(headers, np.reshape(rows, (-1, 3)).T, strict=True))


def _render_tag(tag: str, value: Any) -> str:
    if isinstance(value, float | np.floating):
        is_count = float(value).is_integer() and abs(float(value)) < 1e9
        return f"<{tag}>{value:{'.0f' if is_count else '.5g'}}</{tag}>"
    return f"<{tag}{_ALIGN_LEFT * isinstance(value, str)}>{html.escape(str(value))}</{tag}>"


def _render_table(rows: Sequence[str], head: str = "") -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table>{head and f'<thead><tr>{head}</tr></thead>'}<tbody>{body}</tbody></table>"


@dataclass(frozen=True)
class View:
    """A title, and any of a table, named values and notes, all in plain text."""

    title: str
    #: The table's row labels.
    labels: Sequence[Any] = ()
    columns: Mapping[str, Array] = field(default_factory=dict)
    properties: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def from_frame(cls, title: str, frame: Any, **options: Any) -> "View":
        """A view whose table is a DataFrame."""
        return cls(title, frame.index, {name: frame[name].array for name in frame}, **options)

    @classmethod
    def from_batch(cls, title: str, values: Mapping[str, Array], **options: Any) -> "View":
        """A view whose table is the `spread` of `values`."""
        return cls(title, list(values), compute_percentiles(values), **options)

    def render_html(self) -> str:
        """The view, with only the first rows of a long table."""
        parts, notes = [f"<p><b>{html.escape(self.title)}</b></p>"], list(self.notes)
        if len(self.labels):
            rows = [
                _render_tag("th", label)
                + "".join(_render_tag("td", values[row]) for values in self.columns.values())
                for row, label in enumerate(self.labels[:_MAX_ROWS])
            ]
            head = "".join(f"<th>{html.escape(str(title))}</th>" for title in ("", *self.columns))
            parts.append(_render_table(rows, head))
            if len(self.labels) > _MAX_ROWS:
                notes.insert(0, f"The first {_MAX_ROWS} of {len(self.labels):,} rows are shown.")
        if self.properties:
            rows = [_render_tag("th", k) + _render_tag("td", v) for k, v in self.properties.items()]
            parts.append(_render_table(rows))
        parts += [_render_tag("p", note) for note in notes if note]
        # MathJax would typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Viewable:
    """A result that a notebook shows as its `_create_view`. Its public methods are entry points."""

    def __init_subclass__(cls) -> None:
        wrap_public_methods(cls)

    def _create_view(self) -> View:
        raise NotImplementedError

    def _repr_html_(self) -> str | None:
        return None if is_traced(self) else self._create_view().render_html()
