"""What a file in `codemods/` declares, and how those files are found."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from autograd_fix.analysis.diagnosis import Diagnosis
    from autograd_fix.analysis.trace import Trace


class Trigger(NamedTuple):
    """Code to trace even when no backward call leads to it: a function that matches all of the expressions."""

    patterns: tuple[str, ...]  # the first is searched for most often, so it should be rare and start with literal text
    function: str = ""  # only functions of this name; else any, and a file's top level
    follows_imports: bool = False


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str  # one line
    explanation: str  # Markdown paragraphs
    broken: str  # a whole program with the mistake
    repaired: str  # the same program after the repair, or after a suggestion's first choice
    find: Callable[[Trace], Iterable[Diagnosis]]
    triggers: tuple[Trigger, ...] = ()
    on_by_default: bool = True


@cache
def all_rules() -> dict[str, Rule]:
    package = importlib.import_module("autograd_fix.codemods")
    modules = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    rules: list[Rule] = [importlib.import_module(module).RULE for module in modules]
    return {rule.name: rule for rule in sorted(rules, key=lambda rule: rule.name)}
