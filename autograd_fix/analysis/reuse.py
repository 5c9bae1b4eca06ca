"""Backward calls that walk into a graph which an earlier one has already used."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from itertools import pairwise

from autograd_fix.analysis import facts, layers, leaves, optimizers, timeline
from autograd_fix.analysis.trace import Trace, graph_of, reachable
from autograd_fix.analysis.values import Op, Value

MOST_CALLS_APART = 4
SAVING = facts.SAVES_RESULT | facts.SAVES_INPUT | facts.SAVES_OPERANDS


@dataclass(frozen=True)
class Reuse:
    first: Value
    second: Value
    shared: list[Value]  # operations in both graphs that keep tensors for backward
    entries: list[Value]  # the reads by which the second graph enters the older one
    steps: list[Value]  # optimizer steps between the two

    @property
    def carriers(self) -> list[Value]:
        """The entries that hand a model's own output from one pass of a loop to the next."""
        loop = timeline.crossed_loop(self.first, self.second)
        if loop is None or not self.steps:
            return []
        carried = [entry for entry in self.entries if timeline.crossed_loop(entry.base, entry) is loop]
        return [entry for entry in carried if _feeds_a_model(entry, self.second)]


def reuses(trace: Trace) -> list[Reuse]:
    calls = trace.all(Op.BACKWARD)
    graphs = {call: optimizers.sure_graph(trace, call.inputs[0]) for call in calls} if len(calls) > 1 else {}
    watched = {read.inputs[0].identity for read in trace.all(Op.GRAD)}
    found = []
    for index, second in enumerate(calls):
        for first in reversed(calls[max(index - MOST_CALLS_APART, 0) : index]):
            onward = _after(first, graphs[second], second.inputs[0])
            shared = [value for value in onward if value in graphs[first] and _saves_tensors(trace, value)]
            if (
                not shared
                or not _both_run(first, second)
                or ("grad" in (first.name, second.name) and _is_partial(first, second))
            ):
                continue
            entries = [
                value
                for value in onward
                if value.op is Op.READ
                and value.time > first.time > value.inputs[0].time
                and value.is_live
                and not value.leaf
                and not layers.is_module(value)
            ]
            # An input that lost its leaf, or a parameter that is not one, has a rule of its own.
            if not any(entry.identity in watched or leaves.is_optimised(trace, entry) for entry in entries):
                steps = timeline.between(trace.all(Op.STEP), first, second)
                found.append(Reuse(first, second, sorted(shared, key=lambda value: value.time), entries, steps))
            break
    return found


@dataclass(frozen=True)
class StaleWeights:
    call: Value  # of the model, before the step
    step: Value
    backward: Value


def stale_weights(trace: Trace) -> list[StaleWeights]:
    """Backward calls that need weights which a step in the same pass has already changed."""
    found = []
    backwards = timeline.backward_calls(trace)
    for first, backward in pairwise(backwards):
        steps = timeline.between(trace.all(Op.STEP), first, backward)
        if not steps or timeline.crossed_loop(first, backward) or not _both_run(first, backward):
            continue
        calls = [
            value
            for value in optimizers.sure_graph(trace, backward.inputs[0])
            if value.op is Op.CALL and _saves_tensors(trace, value)
        ]
        stepped_graph = graph_of(first.inputs[0])
        for step in steps:
            held = optimizers.held_by(trace, step.inputs[0])
            # Weights are only needed for the gradient of a layer's input, which a first layer does not compute.
            needed = [
                call
                for call in calls
                if call.time < step.time
                and (call.name not in facts.SAVES_INPUT_LAYERS or any(arg.is_live for arg in call.args.all()))
            ]
            stale = [call for call in needed if (call in stepped_graph if held is None else call.ref.identity in held)]
            if stale:
                found.append(StaleWeights(stale[0], step, backward))
                break
    return found


def _after(first: Value, graph: dict[Value, None], loss: Value) -> dict[Value, None]:
    """The graph, without what the branch of the first call set anew: there the other arm did not run."""
    branches = {block.node for block in first.block.branches()}

    def inputs(value: Value) -> list[Value]:
        is_reset = value.op is Op.MERGE and value.node in branches and value.time > first.time
        return [source for source in value.flows if source in graph and not (is_reset and source.time < first.time)]

    return reachable([loss], inputs) if branches else graph


def _is_partial(first: Value, second: Value) -> bool:
    """`autograd.grad` only visits the part of a graph that leads to its inputs."""
    return first.inputs[0].base is not second.inputs[0].base


def _both_run(first: Value, second: Value) -> bool:
    if timeline.exclusive(first, second):
        return False
    loop = timeline.crossed_loop(first, second)
    inside = [
        block
        for call in (first, second)
        for block in call.block.branches()
        if loop and loop.node in (outer.node for outer in block.loops())
    ]
    # A call under a condition may run only once in the loop, unless the condition is periodic.
    doubtful = inside if loop else timeline.conditions(first, second)
    return all(
        isinstance(block.node, ast.If) and any(isinstance(node, ast.Mod) for node in ast.walk(block.node.test))
        for block in doubtful
    )


def _saves_tensors(trace: Trace, value: Value) -> bool:
    if value.op is Op.CALL and value.ref is not None:
        return optimizers.is_a_model(trace, value.ref) and not optimizers.is_held_fixed(trace, value.ref.identity)
    if value.op is not Op.MATH or value.name not in SAVING or not value.is_live:
        return False
    return any(source.leaf for source in graph_of(value))


def _feeds_a_model(entry: Value, backward: Value) -> bool:
    return any(
        value.op is Op.CALL and value.ref is not None and value.time > entry.time and entry in graph_of(value)
        for value in graph_of(backward.inputs[0])
    )
