"""Keeping users' names the same text wherever they are compared or shown."""

import re
import unicodedata

# A plain negative number is no formula.
_FORMULA = r"(?!-\d+(?:\.\d+)?\Z)(?:\s*[=+\-@]|[\t\r])"


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and keyboards give them as one."""
    return unicodedata.normalize("NFC", name)


def one_line(text: str) -> str:
    """Without line breaks, or anything else that a terminal would obey."""
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def to_cell(text: str) -> str:
    """With an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if re.match(f"'*{_FORMULA}", text) else text


def from_cell(cell: str) -> str:
    """Undoes `to_cell`."""
    return cell[1:] if re.match(f"'+{_FORMULA}", cell) else cell
