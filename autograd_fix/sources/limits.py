"""How large and how deeply nested a file may be."""

from __future__ import annotations

import io
import sys
import tokenize
from contextlib import suppress

# A syntax tree takes up to about 100 bytes for each character of dense code.
MAX_CODE_CHARACTERS = 2_000_000
MAX_SCRIPT_BYTES = 4 * MAX_CODE_CHARACTERS
MAX_NOTEBOOK_BYTES = 100_000_000
MAX_DEPTH = 500
_FRAMES_PER_LEVEL = 12
_LONGEST_SAFE_CHAIN = 100_000  # tokens

TOO_LONG = f"too large: the limit is {MAX_CODE_CHARACTERS:,} characters of code"
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels of statements and expressions"


def allow_deep_code() -> None:
    """Give recursive walks the room for `MAX_DEPTH`. Python's default stops them at a sum of a few hundred terms."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), MAX_DEPTH * _FRAMES_PER_LEVEL))


def would_crash_parser(text: str) -> bool:
    """Python 3.10 overflows its C stack on an endless `a + b + ...`. Later versions raise RecursionError."""
    if sys.version_info >= (3, 11) or len(text) <= _LONGEST_SAFE_CHAIN:
        return False
    chains = [0]  # tokens since the last comma or statement, at each level of brackets
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
            chains[-1] = 0 if token.type == tokenize.NEWLINE or token.string == "," else chains[-1] + 1
            if chains[-1] > _LONGEST_SAFE_CHAIN:
                return True
            if token.string in ("(", "[", "{"):
                chains.append(0)
            elif token.string in (")", "]", "}") and len(chains) > 1:
                chains.pop()
    return False
