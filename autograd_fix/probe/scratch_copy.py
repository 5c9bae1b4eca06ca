"""A copy of a project that its program can run in, and write to, without touching the real one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from autograd_fix.sources.source import Source

# Data beyond these limits is linked. The observer breaks a link, or refuses, when the program writes through it.
_LARGEST_FILE = 16 << 20
_MOST_BYTES = 512 << 20
_MOST_ENTRIES = 2_000
_LINKED = {".git", ".hg", "node_modules"}


def copy_tree(tree: Path, copy: Path, sources: Iterable[Source]) -> None:
    """Make `copy` hold `tree`, with `sources` in place of their files."""
    replaced = {source.path.resolve(): source for source in sources}
    needed = {parent for path in replaced for parent in path.parents} | {tree}
    room = _MOST_BYTES
    pending = [tree]
    while pending:
        folder = pending.pop()
        target = copy / folder.relative_to(tree)
        try:
            entries = list(os.scandir(folder))
        except OSError:
            entries = []
        if folder not in needed and _is_bulk(folder, entries):
            target.symlink_to(folder, target_is_directory=True)
            continue
        target.mkdir()
        for entry in entries:
            path, twin = Path(entry.path), target / entry.name
            if path in replaced or path == copy.parent or entry.name == "__pycache__":
                continue
            if entry.is_symlink():
                end = Path(os.path.realpath(path))
                twin.symlink_to(copy / end.relative_to(tree) if end.is_relative_to(tree) else end)
            elif entry.is_dir():
                pending.append(path)
            elif entry.is_file():
                size = entry.stat().st_size
                # Python finds a script's neighbours through its real path, so code is never linked.
                if path.suffix != ".py" and size > min(_LARGEST_FILE, room):
                    twin.symlink_to(path)
                    continue
                room -= size
                with suppress(PermissionError):  # the program could not have read it either
                    shutil.copy2(path, twin)
    for path, source in replaced.items():
        twin = copy / path.relative_to(tree)
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.write_bytes(source.encode())
        with suppress(FileNotFoundError):
            shutil.copymode(path, twin)


def _is_bulk(folder: Path, entries: list[os.DirEntry[str]]) -> bool:
    names = {entry.name for entry in entries}
    is_environment = not names.isdisjoint({"pyvenv.cfg", "conda-meta"})
    is_data = len(names) > _MOST_ENTRIES and not any(name.endswith(".py") for name in names)
    return folder.name in _LINKED or is_environment or is_data
