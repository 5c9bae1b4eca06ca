"""The files of a project as one run sees them: the disk, under any unsaved or repaired texts."""

from __future__ import annotations

import tokenize
from collections.abc import Iterable
from pathlib import Path

from autograd_fix.findings import Edit
from autograd_fix.sources.source import Source, SourceError


class Workspace:
    def __init__(self, overlays: Iterable[Source] = ()) -> None:
        self.overlays = {source.path: source for source in overlays}

    def read(self, path: Path) -> Source:
        if path in self.overlays:
            return self.overlays[path]
        try:
            with path.open("rb") as file:
                encoding, _ = tokenize.detect_encoding(file.readline)
            return Source(path, path.read_bytes().decode(encoding))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise SourceError(path, str(error)) from None

    def is_file(self, path: Path) -> bool:
        return path in self.overlays or path.is_file()

    def edited(self, edits: Iterable[Edit]) -> Workspace:
        """A workspace in which the edits are made. The disk is not touched."""
        by_path: dict[Path, list[Edit]] = {}
        for edit in edits:
            by_path.setdefault(edit.span.path, []).append(edit)
        return Workspace([*self.overlays.values(), *(self.read(path).edited(by_path[path]) for path in by_path)])
