"""What a rule reports: a fault in terms of the value graph, with ways to repair it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autograd_fix.analysis.modules import Module
from autograd_fix.analysis.values import Value
from autograd_fix.findings import Oracle, Span, Tier

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch


@dataclass(frozen=True)
class Site:
    """A place in the code that is not a value, such as a statement."""

    module: Module
    node: ast.AST

    @property
    def span(self) -> Span:
        return self.module.span(self.node)


Located = Value | Site


class NoRepair(Exception):
    """Raised while writing a repair that cannot be made whole. The message tells the user why."""


@dataclass(frozen=True)
class Repair:
    title: str
    write: Callable[[Patch], None] | None = None  # None for a choice that can only be described
    note: str = ""


@dataclass(frozen=True)
class Diagnosis:
    at: Located
    message: str
    tier: Tier
    oracle: Oracle
    faults: Sequence[Located]
    sinks: Sequence[Value] = ()
    story: Sequence[tuple[Located, str]] = ()
    repairs: Sequence[Repair] = ()
    path: Collection[Value] = ()
    context: Sequence[Value] = ()  # further values whose functions have to run to show the fault
    provisional: bool = False  # a caller in another file may know better


def quote(at: Located) -> str:
    """Code for a message, in backticks, on one line, and short."""
    text = " ".join((at.node.arg if isinstance(at.node, ast.arg) else at.module.text_of(at.node)).split())
    return f"`{text if len(text) <= 40 else text[:37] + '...'}`"
