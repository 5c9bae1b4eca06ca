"""Find, repair and verify PyTorch autograd mistakes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autograd_fix.api import apply, check
    from autograd_fix.errors import UsageError
    from autograd_fix.probe.watch import watch
    from autograd_fix.results import Report, Result

__version__ = "0.1.0"
__all__ = ["Report", "Result", "UsageError", "__version__", "apply", "check", "watch"]

# Loaded on first use, so that a command or a watched program pays only for the part that it needs.
_HOMES = {
    "Report": "results",
    "Result": "results",
    "UsageError": "errors",
    "apply": "api",
    "check": "api",
    "watch": "probe.watch",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
