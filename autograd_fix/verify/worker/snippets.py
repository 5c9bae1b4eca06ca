"""Scripts that repeat a verdict's two runs."""

from __future__ import annotations

from .trial import Trial


def snippets(trial: Trial) -> list[tuple[str, str]]:
    return []
