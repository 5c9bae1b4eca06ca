"""A finding as it leaves the user's process, and the wording of those that a cut causes."""

from __future__ import annotations

from dataclasses import dataclass, field

from .cuts import Kind, Trail
from .places import Location, Place

_RULES = {
    Kind.NUMBER: "item-in-loss",
    Kind.REWRAP: "rewrapped-tensor",
    Kind.CHECKPOINT: "reentrant-checkpoint",
    Kind.DISCRETE: "non-differentiable-op",
    Kind.GRADIENT: "missing-create-graph",
    Kind.DETACH: "item-in-loss",
    Kind.NO_GRAD: "no-grad-in-training",
    Kind.LIBRARY: "no-gradient",
}
_EFFECTS = {
    Kind.NUMBER: "turns this value into plain numbers",
    Kind.REWRAP: "copies this value without its graph",
    Kind.CHECKPOINT: "builds no graph when none of its inputs needs a gradient",
    Kind.DISCRETE: "has no gradient",
    Kind.GRADIENT: "without `create_graph=True` returns a constant",
    Kind.DETACH: "cuts this value off from its graph",
    Kind.NO_GRAD: "keeps this block from building a graph",
    Kind.LIBRARY: "cuts the graph here",
}


@dataclass
class Symptom:
    rule: str
    at: Location
    message: str
    story: list[tuple[Location, str]] = field(default_factory=list)


def story(*steps: tuple[Place | Location | None, str]) -> list[tuple[Location, str]]:
    """One step a line, without those whose place is unknown."""
    lines: dict[tuple[str, int], tuple[Location, str]] = {}
    for place, label in steps:
        if place is not None:
            at = place.location if isinstance(place, Place) else place
            lines.setdefault((at.file, at.line), (at, label))
    return list(lines.values())


def cut_symptom(trail: Trail, consequence: str, *ending: tuple[Place | None, str]) -> Symptom:
    cut, culprit = trail.cut, trail.culprit
    rule = _RULES[culprit.kind]
    if culprit.kind is Kind.DETACH and trail.later:
        rule = _RULES[Kind.REWRAP]
    cuts = [(each.at, "cut" if each is cut else "still cut") for each in (cut, *trail.later)]
    start = cut.source.location if cut.source else None
    on_own_line = start is not None and all(start[:2] != at[:2] for at, _ in cuts)
    steps = story((start if on_own_line else None, "has a graph"), *cuts, *ending)
    operation = culprit.operation if culprit.at[:2] == cut.at[:2] else cut.operation
    effect = _EFFECTS[(culprit if operation is culprit.operation else cut).kind]
    return Symptom(rule, cut.at, f"{operation} {effect}, so {consequence}", steps)


def prefixes(name: str) -> list[str]:
    """`net`, `net.fc` and `net.fc.bias` for the last of them."""
    ends = (index for index, character in enumerate(name + ".") if character in ".[")
    return [name[:end] for end in ends if name[:end] != "self"]
