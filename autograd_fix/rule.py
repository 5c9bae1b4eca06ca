"""What a file in `codemods/` declares, and how those files are found."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autograd_fix.analysis.diagnosis import Diagnosis
    from autograd_fix.analysis.trace import Trace


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str  # one line
    explanation: str  # Markdown paragraphs
    broken: str  # a whole program with the mistake
    repaired: str  # the same program after the repair, or after a suggestion's first choice
    find: Callable[[Trace], Iterable[Diagnosis]]
    # Functions to trace even when no backward call leads to them: those that match every expression of one tuple.
    # The first expression is searched for in whole files, so it should start with literal text.
    triggers: tuple[tuple[str, ...], ...] = ()
    on_by_default: bool = True


@cache
def all_rules() -> dict[str, Rule]:
    package = importlib.import_module("autograd_fix.codemods")
    modules = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    rules: list[Rule] = [importlib.import_module(module).RULE for module in modules]
    return {rule.name: rule for rule in sorted(rules, key=lambda rule: rule.name)}
