"""Running the engine off the event loop, one call at a time."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from autograd_fix.checking import check_file
from autograd_fix.findings import Finding
from autograd_fix.sources.settings import Configuration
from autograd_fix.sources.workspace import Workspace

T = TypeVar("T")

# The engine's cache of parsed modules is not made for several threads.
ENGINE = threading.Lock()


def with_engine(work: Callable[[], T]) -> T:
    with ENGINE:
        return work()


async def check(workspace: Workspace, path: Path, *, repairs: bool) -> list[Finding]:
    """As the `check` command does, with the settings read afresh."""
    return await asyncio.to_thread(with_engine, lambda: check_file(workspace, path, Configuration(), repairs=repairs))
