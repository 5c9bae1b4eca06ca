"""Patterns in the syntax of .gitignore, anchored at a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path


class Patterns:
    def __init__(self, root: Path, lines: Iterable[str]) -> None:
        """Raises ValueError for a malformed pattern."""
        from pathspec import GitIgnoreSpec  # here, since a run without patterns should not pay for the import

        self._prefix = os.path.join(root, "")
        try:
            self._spec = GitIgnoreSpec.from_lines(lines)
        except re.error as error:
            raise ValueError(error.msg) from None

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """True if the path is matched, False if a `!` pattern takes it back, and None if no pattern speaks of it."""
        name = str(path)
        if not name.startswith(self._prefix):
            return None
        return self._spec.check_file(name[len(self._prefix) :] + "/" * is_folder).include
