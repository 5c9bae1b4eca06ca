"""Naming the cause of a syntax error: a slip, Python 2, or syntax newer than this interpreter."""

from __future__ import annotations

import re
import sys

from autograd_fix.sources.limits import TOO_DEEP

# Patterns are compiled on demand, since most runs meet no syntax error.
_TOO_DEEP_MESSAGE = r"too many (nested|levels of indentation|statically nested)"
_PYTHON_2_MESSAGE = r"Missing parentheses in call to|leading zeros in decimal|parameters cannot be parenthesized"
_PYTHON_2_LINE = r"""(?x)
    ^\s*(print|exec)\s+["'\w] | ^\s*raise\s+[\w.]+\s*, | ^\s*except\s+[\w.(), ]+,\s*[a-z_]\w*\s*:
    | \bur["'] | \b\d+L\b | \s<>\s | [=(+,]\s*`[\w.]+`
"""
_ASYNC_ARGUMENT = r"[(,]\s*async\s*="
_NEWER_LINES = (
    ((3, 11), r"^\s*except\s*\*"),
    ((3, 12), r"^\s*(type\s+\w+\s*[=\[]|(async\s+def|def|class)\s+\w+\s*\[)"),
    ((3, 12), r"""\b[fF](["'])(?:(?!\1).)*\{[^{}"']*\1.*\}"""),  # an f-string that reuses its own quotes
    ((3, 14), r"""(?<![\w"'\\])[tT][rR]?["']|^\s*except\s+[\w.]+(\s*,\s*[\w.]+)+\s*:"""),
    ((3, 15), r"^\s*lazy\s+(import|from)\s"),
)
_NEWER_MESSAGES = (((3, 12), r"f-string expression part cannot include"),)


def explain_syntax_error(message: str, line: str, where: str) -> str:
    if re.search(_TOO_DEEP_MESSAGE, message):
        return f"{where} is {TOO_DEEP.partition(':')[0]} for Python: {message}"
    line = line[:1000]
    if re.search(_PYTHON_2_MESSAGE, message) or re.search(_PYTHON_2_LINE, line):
        return f"syntax error on {where}: this looks like Python 2, and only Python 3 can be checked"
    if re.search(_ASYNC_ARGUMENT, line):
        return f"syntax error on {where}: `async` is a keyword since Python 3.7, and torch now calls it `non_blocking`"
    for subject, signs in ((line, _NEWER_LINES), (message, _NEWER_MESSAGES)):
        for (major, minor), pattern in signs:
            if sys.version_info < (major, minor) and re.search(pattern, subject):
                running = f"{sys.version_info.major}.{sys.version_info.minor}"
                return (
                    f"syntax error on {where}: this looks like Python {major}.{minor} syntax, and autograd-fix "
                    f"runs on Python {running}. Install it in the project's own environment"
                )
    return f"syntax error on {where}: {message}"
