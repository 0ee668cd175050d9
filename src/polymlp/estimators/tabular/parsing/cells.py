"""Cell normalization, missing markers and `CellError`, which the parsers share."""

import re
from typing import Any

from polymlp.data.labels import is_missing_value
from polymlp.data.tables import fold_text

MAX_TEXT_LENGTH = 80  # Of a number, date or duration. It bounds the time of a pattern match.

MISSING_MARKER = re.compile(
    r"[-?.*_/–—]*|[(\[<]?(#?n ?[/.]? ?[ad]\.?|null|none|blank|empty|nil|missing|unknown)[)\]>]?"
    r"|undefined|not (available|applicable)|no data|tbd|\\n|#[\w/]+!|#name\?|#n/a n/a|nat"
    r"|[-$€£]?nan( ?[%€]| [a-z]{1,2})?|0000-00-00( 00:00:00)?"
)


class CellError(ValueError):
    """A cell cannot be read. The caller adds the column's name and the row."""

    def __init__(self, cell: Any, reason: str) -> None:
        super().__init__(reason)
        self.cell = cell


def normalize_cell(cell: Any) -> Any:
    """Return None for a missing cell, folded text for text, and a timestamp for a period."""
    if isinstance(cell, str):
        text = fold_text(cell)
        return None if MISSING_MARKER.fullmatch(text) else text
    if is_missing_value(cell):
        return None
    return cell.to_timestamp() if hasattr(cell, "to_timestamp") else cell


def match_text(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return pattern.fullmatch(text) if len(text) <= MAX_TEXT_LENGTH else None
