"""Turning a notebook cell into plain Python of the same length, so that offsets mean the same in both."""

from __future__ import annotations

import ast
import re
import warnings

_CELL_MAGIC = re.compile(r"(?:\s*#[^\n]*\n)*\s*%%(\w+)")
_RUN_PYTHON = frozenset({"capture", "debug", "memit", "prun", "time", "timeit"})
_NAME = r"[^\W\d][\w.]*"
_ESCAPED = re.compile(rf"[%!?]|{_NAME}\*?\?\??[ \t]*$")
_WITHOUT_ESCAPE = re.compile(
    r"(cat|cd|conda|cp|env|load_ext|ls|matplotlib|mkdir|mv|pip|pwd|rm|run|uv)[ \t]+(?:[\w/~\"'$-]|\.[./\w]|\.$)"
)
_ASSIGNED = re.compile(rf"\(?{_NAME}(?:[ \t]*,[ \t]*{_NAME})*\)?[ \t]*=[ \t]*(?=[%!]\S|![ \t])")
_TIMED = re.compile(r"%time[ \t]+")
_INDENT = re.compile(r"[ \t\f]*")
_MAGIC_LINE = re.compile(r"(?:\\\r?\n|[^\r\n])*")
_TOKEN = re.compile(
    r"""(?xs) \#[^\r\n]* | \\\r?\n
    | '''(?:\\.|[^\\])*?''' | \"\"\"(?:\\.|[^\\])*?\"\"\" | '(?:\\.|[^\\'\n])*' | "(?:\\.|[^\\"\n])*"
    | (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<end>\r\n|\r|\n)"""
)


def holds_python(cell: str) -> bool:
    """False for a cell such as `%%bash` or `%%writefile`, whose body the kernel does not run."""
    magic = _CELL_MAGIC.match(cell)
    return magic is None or magic[1] in _RUN_PYTHON


def mask_magics(cell: str) -> tuple[str, list[range]]:
    """The cell with its magics and shell lines hidden from Python, and the ranges that they take."""
    masked: list[str] = []
    hidden: list[range] = []
    position = 0
    while position < len(cell):
        start = _match_end(_INDENT, cell, position)
        line = cell[start : _match_end(_MAGIC_LINE, cell, start)]
        skipped, disguise = _disguise(line, indented=start > position)
        start += skipped
        if disguise:
            hidden.append(range(start, start + len(disguise)))
        masked += (cell[position:start], disguise)
        start += len(disguise)
        position = _statement_end(cell, start)
        masked.append(cell[start:position])
    return "".join(masked), hidden


def _disguise(line: str, indented: bool) -> tuple[int, str]:
    """How many characters of the line stay, and what stands in for those that follow."""
    if (timed := _TIMED.match(line)) and _parses("0;" + line[timed.end() :]):
        return 0, "0;".ljust(timed.end())
    if _ESCAPED.match(line) or (_WITHOUT_ESCAPE.match(line) and not _parses(line)):
        # An indented magic may be its block's only statement.
        return 0, _comment_out(line, "0#" if indented else "#")
    if assigned := _ASSIGNED.match(line):
        value = line[assigned.end() :]
        if (timed := _TIMED.match(value)) and _parses("_=" + value[timed.end() :]):
            return assigned.end(), " " * timed.end()
        return assigned.end(), _comment_out(value, "_#")
    return 0, ""


def _comment_out(magic: str, opening: str) -> str:
    return re.sub(r"(?<=\n)[^\r\n]", "#", (opening + magic[len(opening) :])[: len(magic)])


def _statement_end(cell: str, position: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(cell, position):
        if token.lastgroup == "end" and depth <= 0:
            return token.end()
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
    return len(cell)


def _match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _parses(line: str) -> bool:
    """Whether the line is Python, or the start of a statement that goes on in brackets."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(line)
    except SyntaxError as error:
        return "never closed" in error.msg
    except (ValueError, RecursionError, MemoryError):
        return False
    return True
