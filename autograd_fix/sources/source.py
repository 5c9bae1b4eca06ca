"""One file's Python text, and positions in it."""

from __future__ import annotations

import ast
import re
import warnings
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autograd_fix.findings import Edit

LINE_END = re.compile(r"\r\n|\r|\n")


class SourceError(Exception):
    """A file that cannot be read, parsed or written."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause


@dataclass(frozen=True)
class Place:
    """Line and column count from 1, in characters, and within `cell` for a notebook."""

    line: int
    column: int
    cell: int | None = None


@dataclass(frozen=True)
class Source:
    path: Path  # absolute
    text: str  # with the file's own line ends, and without a BOM

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in LINE_END.finditer(self.text))]

    def parse(self) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text)
        except SyntaxError as error:
            raise SourceError(self.path, f"syntax error on line {error.lineno}: {error.msg}") from None

    def offset(self, line: int, byte_column: int) -> int:
        """The index in `text` of a position as `ast` gives it."""
        start = self.line_starts[line - 1]
        head = self.text[start : start + byte_column]
        return start + (len(head) if head.isascii() else len(head.encode()[:byte_column].decode()))

    def place(self, offset: int) -> Place:
        line = bisect_right(self.line_starts, offset)
        return Place(line, offset - self.line_starts[line - 1] + 1)

    def edited(self, edits: Iterable[Edit]) -> Source:
        text = self.text
        for edit in sorted(edits, reverse=True):
            text = text[: edit.span.start] + edit.text + text[edit.span.end :]
        return replace(self, text=text)
