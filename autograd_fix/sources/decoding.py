"""From a file's bytes to a `Source` that gives the same bytes back."""

from __future__ import annotations

import codecs
import os
import re
import stat
import tokenize
from pathlib import Path

from autograd_fix.sources.limits import MAX_NOTEBOOK_BYTES, MAX_SCRIPT_BYTES, TOO_LONG
from autograd_fix.sources.source import Source, SourceError

_FIRST_TWO_LINES = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)?([^\r\n]*)")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def is_notebook(path: Path) -> bool:
    return path.name.lower().endswith(".ipynb")


def read_bytes(path: Path) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise SourceError(path, "not a regular file")
        if is_notebook(path):
            if status.st_size > MAX_NOTEBOOK_BYTES:
                raise SourceError(path, f"too large: the limit for a notebook is {MAX_NOTEBOOK_BYTES // 10**6} MB")
        elif status.st_size > MAX_SCRIPT_BYTES:
            raise SourceError(path, TOO_LONG)
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise SourceError(path, f"cannot be read: {os_cause(error)}") from None


def os_cause(error: OSError) -> str:
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]


def decode(path: Path, data: bytes) -> Source:
    if data.startswith(_WIDE_MARKS) or b"\0" in data[:2]:
        raise SourceError(path, "saved as UTF-16 or UTF-32, which Python cannot run. Save it as UTF-8")
    if is_notebook(path):
        from autograd_fix.sources.notebook import Notebook

        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        return Notebook.from_json(path, _text(path, data, encoding, "Save it as UTF-8"), encoding)
    encoding = _declared_encoding(path, data)
    advice = "Save the file as UTF-8, or name its encoding in a `# coding:` line"
    return Source(path, _text(path, data, encoding, advice), encoding=encoding)


def _declared_encoding(path: Path, data: bytes) -> str:
    head = _FIRST_TWO_LINES.match(data)
    assert head is not None
    # tokenize insists on UTF-8 in these lines, though Python lets the coding line itself be in the named encoding.
    lines = (line.decode(errors="replace").encode() + b"\n" for line in head.groups())
    try:
        return tokenize.detect_encoding(lines.__next__)[0]
    except SyntaxError as error:
        raise SourceError(path, f"its `# coding:` line cannot be followed ({error.msg})") from None


def _text(path: Path, data: bytes, encoding: str, advice: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        name = encoding.removesuffix("-sig").upper()
        cause = f"byte 0x{error.object[error.start]:02x} on line {line} is not valid {name}. {advice}"
        raise SourceError(path, cause) from None
    except (LookupError, UnicodeError):
        raise SourceError(path, f"its `# coding:` line names {encoding}, which is not a text encoding") from None
