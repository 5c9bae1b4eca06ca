"""How large and how deeply nested a file may be."""

from __future__ import annotations

import sys

# A syntax tree takes up to about 100 bytes for each character of dense code.
MAX_CODE_CHARACTERS = 2_000_000
MAX_SCRIPT_BYTES = 4 * MAX_CODE_CHARACTERS
MAX_NOTEBOOK_BYTES = 100_000_000
MAX_DEPTH = 500
_FRAMES_PER_LEVEL = 12

TOO_LONG = f"too large: the limit is {MAX_CODE_CHARACTERS:,} characters of code"
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels of statements and expressions"


def allow_deep_code() -> None:
    """Give recursive walks the room for `MAX_DEPTH`. Python's default stops them at a sum of a few hundred terms."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), MAX_DEPTH * _FRAMES_PER_LEVEL))
