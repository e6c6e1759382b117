"""Names in CSV files. A spreadsheet runs a cell such as `=1+1` unless an apostrophe leads it."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_cell(name: str) -> str:
    """`name` as a cell that a spreadsheet shows as text."""
    return f"'{name}" if _needs_apostrophe(name) else name


def from_cell(cell: str) -> str:
    """The name that `to_cell` was given."""
    return cell.removeprefix("'") if _needs_apostrophe(cell) else cell


def _needs_apostrophe(text: str) -> bool:
    # Looking past apostrophes keeps the names `=x` and `'=x` apart.
    return text.lstrip("'").startswith(_FORMULA_STARTS)
