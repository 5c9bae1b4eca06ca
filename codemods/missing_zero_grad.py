from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

from autograd_fix.analysis import naming, timeline
from autograd_fix.analysis.diagnosis import Diagnosis, Repair, quote
from autograd_fix.analysis.trace import Trace
from autograd_fix.analysis.values import Kind, Op, Value
from autograd_fix.findings import Oracle, Tier
from autograd_fix.rule import Rule

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch


def find(trace: Trace) -> Iterator[Diagnosis]:
    by_optimizer: dict[Value, list[Value]] = {}
    for call in trace.all(Op.STEP):
        by_optimizer.setdefault(call.inputs[0].identity, []).append(call)
    for optimizer, steps in by_optimizer.items():
        step = _uncleared(trace, steps) if not _may_be_cleared_elsewhere(trace, optimizer) else None
        if step:
            previous = next(reversed(timeline.between(trace.all(Op.STEP), None, step)), None)
            backwards = timeline.between(timeline.backward_calls(trace), previous, step)
            backwards = backwards or timeline.between(timeline.backward_calls(trace), None, step)[-1:]
            yield Diagnosis(
                at=step,
                message=f"the gradients of {quote(step.inputs[0])} are not cleared between steps, "
                "so each step applies all earlier ones again",
                # With no loop in sight, the caller that brought the optimizer may clear it.
                tier=Tier.UNSAFE if len(steps) == 1 and optimizer.op is Op.OUTSIDE else Tier.SAFE,
                oracle=Oracle.UPDATE,
                faults=[step],
                sinks=backwards,
                story=[(backwards[0], "adds to the old gradients"), (step, "applies the sum")],
                repairs=[Repair("Clear the gradients on every step", partial(_repair, step, backwards))],
            )


def _uncleared(trace: Trace, steps: list[Value]) -> Value | None:
    backwards = timeline.backward_calls(trace)
    clearings = [call for call in trace.all(Op.ZERO_GRAD) if timeline.may_clear(trace, call, steps[0].inputs[0])]
    for earlier, step in pairwise(steps):
        filled = timeline.between(backwards, None, earlier)
        if filled and timeline.crossed_loop(earlier, step) and timeline.between(backwards, earlier, step):
            start = timeline.crossed_loop(earlier, step)
            # A clearing anywhere in the loop may be conditional on a count that two passes do not reach.
            if not any(start and start.node in [loop.node for loop in call.block.loops()] for call in clearings):
                return step
    # A step function with no loop in sight is called again and again all the same.
    only = steps[0]
    is_kept = only.inputs[0].identity.frame is not only.frame or only.inputs[0].identity.op is Op.OUTSIDE
    is_a_library = only.inputs[0].identity.op is Op.OUTSIDE and trace.project.workspace.is_file(
        only.module.path.parent / "__init__.py"
    )
    if _closure(only):  # it is called several times in one step
        inside = [
            call
            for call in (*backwards, *clearings)
            if any(frame.node is _closure(only) for frame in call.frame.stack())
        ]
        return (
            only
            if inside
            and all(call.op is Op.BACKWARD for call in inside)
            and (only.inputs[0].identity.name == "LBFGS" or not clearings)
            else None
        )
    if (
        len(steps) == 1
        and not is_a_library
        and is_kept
        and not clearings
        and timeline.between(backwards, None, only)
        and only.frame.enclosing
    ):
        nearby = [only.module.path, *trace.project.importers(only.module.path)]
        return None if any("zero_grad" in trace.project.text(path) for path in nearby) else only
    return None


def _closure(step: Value) -> object:
    return next((given.ref.node for given in step.inputs[1:] if given.kind is Kind.FUNCTION), None)


def _may_be_cleared_elsewhere(trace: Trace, optimizer: Value) -> bool:
    """Code out of sight gets the optimizer or its owner, or `zero_grad` is named without being called."""
    owners = {store.inputs[0].identity for store in trace.all(Op.STORE) if store.inputs[1].identity is optimizer}
    owners |= {optimizer, *(value.identity for value in optimizer.inputs[:1] if optimizer.op is Op.OUTSIDE)}
    for call in trace.all(Op.CALL):
        given = call.args.positional[call.ref is None and call.library == "" :] + list(call.args.named.values())
        is_inspection = call.library in ("torch", "builtins") or not naming.words(call.name).isdisjoint(
            {"lr", "save", "load", "checkpoint", "scheduler", "schedule"}
        )
        if not is_inspection and any(value.identity in owners for value in given):
            return True
    return any(value.name == "zero_grad" and value.op is Op.READ for value in trace.values)


def _repair(step: Value, backwards: list[Value], patch: Patch) -> None:
    editor, first = patch.at(step), backwards[0]
    line = f"{editor.text(step.inputs[0].node)}.zero_grad()"
    if first.frame.node is _closure(step):
        patch.at(first).insert_before(first.statement, [line])
    elif first.block is step.block or (
        first.frame is step.frame and first.statement in step.module.siblings(step.statement)
    ):
        editor.insert_before(first.statement, [line])
    else:
        editor.insert_after(step.statement, [line])  # keeps a window over which gradients add up


RULE = Rule(
    name="missing-zero-grad",
    summary="An optimizer's gradients are never cleared between its steps.",
    explanation="""\
Backward adds to `.grad`. Without `zero_grad()`, each step applies the sum of all gradients so far, and training
drifts or diverges.

The repair clears that optimizer's gradients once for each step. Where gradients are accumulated over several
batches on purpose, it clears them after the step and keeps the window.""",
    broken="""\
import torch.nn.functional as F


def train(model, loader, optimizer):
    for x, y in loader:
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
""",
    repaired="""\
import torch.nn.functional as F


def train(model, loader, optimizer):
    for x, y in loader:
        loss = F.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
""",
    find=find,
)
