from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from autograd_fix.analysis import timeline
from autograd_fix.analysis.diagnosis import Diagnosis, NoRepair, Repair
from autograd_fix.analysis.trace import Trace
from autograd_fix.analysis.values import Op, Value
from autograd_fix.findings import Oracle, Tier
from autograd_fix.rule import Rule

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch


def find(trace: Trace) -> Iterator[Diagnosis]:
    for clip in {clip.node: clip for clip in trace.all(Op.CLIP) if clip.inputs and not _only_measures(clip)}.values():
        steps, applies = trace.all(Op.STEP), partial(_applies, trace, clip)
        earlier = timeline.last_before(steps, clip, applies)
        step = timeline.first_after(steps, clip, applies) or earlier
        if step and (fault := _fault(trace, clip, step, earlier)):
            yield Diagnosis(
                at=clip,
                message=f"the gradients are clipped {fault}",
                tier=Tier.SAFE,
                oracle=Oracle.CLIP,
                faults=[clip],
                story=sorted([(clip, "clips"), (step, "steps")], key=lambda item: item[0].time),
                repairs=[
                    Repair("Clip the final gradients, right before the step", partial(_repair, trace, clip, step))
                ],
                context=[step],
            )


def _only_measures(clip: Value) -> bool:
    return any("inf" in clip.module.text_of(value.node) for value in clip.inputs[1:])


def _applies(trace: Trace, clip: Value, step: Value) -> bool:
    is_in_the_same_pass = timeline.is_within(step, timeline.current_pass(clip))
    return is_in_the_same_pass and timeline.may_concern(trace, clip.inputs[0], step.inputs[0])


def _fault(trace: Trace, clip: Value, step: Value, earlier_step: Value | None) -> str:
    backwards, loop = timeline.backward_calls(trace), timeline.current_pass(clip)
    before = timeline.last_before(backwards, clip, lambda call: timeline.is_within(call, loop))
    if step.time < clip.time:
        is_second = any(other.node is not clip.node for other in timeline.between(trace.all(Op.CLIP), before, step))
        is_late = before and before.time < step.time and not is_second
        return "after the step that they were meant to limit" if is_late else ""
    is_filled = (
        before
        and not timeline.between(trace.all(Op.ZERO_GRAD), before, clip)
        and not (earlier_step and earlier_step.time > before.time)
    )
    by_hand = timeline.last_before(trace.all(Op.STORE), clip, lambda store: store.name == "grad")
    is_filled = is_filled or (by_hand and by_hand.inputs[1].constant is not None)
    following = [call for call in timeline.between(backwards, clip, step) if timeline.is_within(call, loop)]
    if following and not is_filled and not timeline.between(trace.all(Op.CLIP), following[-1], step):
        return "before backward has made them"
    is_own = isinstance(clip.node, ast.Call) and "accelerator" not in clip.module.text_of(clip.node.func)
    if (
        step.ref is not None
        and is_own
        and before
        and before.inputs[0].base.name == "scale"
        and not _unscalings(trace, step, before, clip)
    ):
        return "while they are still multiplied by the loss scale, so the step all but vanishes"
    return ""


def _unscalings(trace: Trace, step: Value, start: Value | None, end: Value) -> list[Value]:
    calls = timeline.between(trace.all(Op.UNSCALE), start, end)
    return [call for call in calls if timeline.may_be_one_optimizer(call.inputs[0], step.inputs[0])]


def _repair(trace: Trace, clip: Value, step: Value, patch: Patch) -> None:
    editor = patch.at(clip)
    if clip.frame is not step.frame:
        raise NoRepair("the clipping and the step are in different functions")
    # With its condition, as in `if max_norm:`, unless the step is under that condition too.
    guards = [
        block.node
        for block in timeline.conditions(clip, step)
        if isinstance(block.node, ast.If) and len(block.node.body) == 1 and clip.statement in block.node.body
    ]
    statement = guards[0] if guards else clip.statement
    is_in_place = (
        clip.time < step.time
        and not timeline.between(timeline.backward_calls(trace), clip, step)
        and not timeline.conditions(step, clip)
    )
    unscalings = _unscalings(trace, step, timeline.last_before(timeline.backward_calls(trace), step), step)
    if step.ref is not None and not unscalings:
        line = f"{editor.text(step.ref.node)}.unscale_({editor.text(step.inputs[0].node)})"
        editor.insert_before(clip.statement if is_in_place else step.statement, [line])
    if not is_in_place or unscalings:
        editor.move(statement, before=step.statement)


RULE = Rule(
    name="clip-order",
    summary="Gradients are clipped before backward, after the step, or before `unscale_`.",
    explanation="""\
Clipping only limits a step when it runs after backward and before that step. Under a `GradScaler` the gradients
must also be unscaled first; otherwise the limit applies to gradients that are thousands of times too large, and the
step shrinks to nothing.

The repair moves the clipping right before the step, and adds `unscale_` once for each step where it is missing.""",
    broken="""\
import torch
import torch.nn.functional as F


def train(model, loader, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        F.mse_loss(model(x), y).backward()
        optimizer.step()
""",
    repaired="""\
import torch
import torch.nn.functional as F


def train(model, loader, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
""",
    find=find,
)
