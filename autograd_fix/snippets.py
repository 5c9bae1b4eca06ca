"""Saving the scripts that a verification ran."""

from __future__ import annotations

from pathlib import Path

from autograd_fix.sources.decoding import os_cause
from autograd_fix.sources.source import SourceError
from autograd_fix.verify.verdict import Verification


def save_snippets(folder: Path, verification: Verification) -> None:
    for name, text in verification.snippets:
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", errors="backslashreplace")
        except OSError as error:
            raise SourceError(path.absolute(), f"cannot be written: {os_cause(error)}") from None
