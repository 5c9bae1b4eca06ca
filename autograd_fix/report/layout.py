"""Building blocks for styled lines. Styles are never parsed out of a string, so `x[i]` stays `x[i]`."""

from __future__ import annotations

from collections.abc import Iterable

from rich.cells import cell_len, chop_cells
from rich.text import Text

from autograd_fix.report.escaping import printable

FILE_WIDTH = 100  # for output that does not go to a terminal


def styled(*pieces: str | tuple[str, str]) -> Text:
    line = Text()
    for piece in pieces:
        text, style = (piece, "") if isinstance(piece, str) else piece
        line.append(printable(text), style)
    return line


def wrapped(line: Text, width: int, hang: int) -> list[Text]:
    """Break between words only, so that a path or a flag can still be copied. Later lines are indented."""
    lines, start, indent = [], 0, 0
    plain = line.plain
    while indent + cell_len(plain[start:]) > width:
        first_word = len(plain) - len(plain[start:].lstrip())
        spaces = [at for at in range(first_word, len(plain)) if plain[at] == " "]
        if not spaces:
            break
        end = max((at for at in spaces if indent + cell_len(plain[start:at]) <= width), default=spaces[0])
        lines.append(Text(" " * indent) + line[start:end])
        lines[-1].rstrip()
        start, indent = len(plain) - len(plain[end:].lstrip()), hang
    return [*lines, Text(" " * indent) + line[start:]] if start < len(plain) or not lines else lines


def padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def table(rows: Iterable[tuple[str, ...]], width: int) -> list[str]:
    """Aligned columns. The widest gives way until all fit, and its cells wrap."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    while sum(widths) + 3 * (len(widths) - 1) > width and max(widths) > 10:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for row in cells:
        parts = [_folded(cell, room) for cell, room in zip(row, widths, strict=True)]
        for index in range(max(map(len, parts))):
            pieces = (padded("".join(part[index : index + 1]), room) for part, room in zip(parts, widths, strict=True))
            lines.append("   ".join(pieces).rstrip())
    return lines


def _folded(text: str, width: int) -> list[str]:
    return [part for line in wrapped(Text(text), width, 0) for part in chop_cells(line.plain, width)] if text else []
