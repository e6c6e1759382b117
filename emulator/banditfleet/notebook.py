"""How a result or a sweep shows in a notebook."""

from collections.abc import Sequence
from html import escape


def table(caption: str, rows: Sequence[Sequence[str]], note: str = "") -> str:
    """HTML in which every name stays text. The first row holds the headings."""
    lines = (_row("td" if place else "th", row) for place, row in enumerate(rows))
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # a notebook would typeset $x_1$
        f"<p>{escape(caption)}</p><table>{''.join(lines)}</table><p>{escape(note)}</p></div>"
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    texts = (escape(cell).replace("\n", "<br>") for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"
