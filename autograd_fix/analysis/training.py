"""The calls that make up a training step: backward, clipping, stepping and clearing."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from autograd_fix.analysis import containers, naming
from autograd_fix.analysis.facts import CLIPPERS
from autograd_fix.analysis.values import CONTAINERS, Arguments, Frame, Grad, Kind, Op, Value

if TYPE_CHECKING:
    from autograd_fix.analysis.tracer import Tracer


def computes_a_loss(frame: Frame) -> bool:
    if frame.name in ("forward", "__call__"):
        return (
            bool(frame.owner) and any(naming.is_loss(owner.node.name) for owner in frame.owner.lineage)
            if frame.owner
            else False
        )
    return naming.is_loss(frame.name) and not naming.is_evaluation(frame.name)


def is_optimizer(value: Value) -> bool:
    if value.kind is Kind.UNKNOWN:
        return naming.is_optimizer(value.label) or naming.is_optimizer(value.identity.name)
    return value.kind is Kind.OPTIMIZER


def is_scaler(value: Value) -> bool:
    return value.identity.name == "GradScaler" or (value.kind is Kind.UNKNOWN and naming.is_scaler(value.label))


def backward(tracer: Tracer, node: ast.AST, name: str, args: Arguments) -> Value:
    """The first input is what is backpropagated."""
    return tracer.effect(Op.BACKWARD, node, name, args)


def gradients(tracer: Tracer, node: ast.AST, args: Arguments) -> Value:
    """`torch.autograd.grad`, whose result only has a graph when it is asked to."""
    backward(tracer, node, "grad", args)
    outputs, create_graph = args.all()[0], args.get(4, "create_graph")
    if args.open or (create_graph and create_graph.constant is not False):
        gradient = tracer.computed(Op.MATH, Kind.TENSOR, node, "autograd.grad", args.all(), (outputs,))
    else:
        gradient = tracer.make(Op.CUT, Kind.TENSOR, node, args.all(), "autograd.grad")
        gradient.severed = outputs.grad >= Grad.UNKNOWN
    gradient.args = args
    return tracer.pack(Kind.TUPLE, node, [gradient], None)


def call_method(tracer: Tracer, receiver: Value, name: str, args: Arguments, node: ast.AST) -> Value | None:
    first = args.positional[0] if args.positional else None
    if name == "backward":
        is_tensor = receiver.kind in (Kind.TENSOR, Kind.NUMBER) or receiver.is_live or receiver.severed
        if first and not is_tensor and not naming.is_loss(receiver.label):
            is_a_loss = first.kind not in CONTAINERS or naming.is_loss(first.label)  # an agent's takes its rewards
            return backward(tracer, node, "framework", args) if is_a_loss else None
        return backward(tracer, node, name, args.after(receiver)) if receiver.kind <= Kind.ARRAY else None
    if name == "manual_backward" and first:
        return backward(tracer, node, "framework", args)
    if name in CLIPPERS:
        return tracer.effect(Op.CLIP, node, name, args)
    if first and is_scaler(receiver):
        return _scaler_method(tracer, receiver, name, first, node)
    if name == "zero_" and _gradient_behind(receiver):
        return tracer.effect(Op.ZERO_GRAD, node, "zero_", Arguments([_gradient_behind(receiver) or receiver]))
    if name == "step" and is_optimizer(receiver):
        if (closure := args.get(0, "closure")) and closure.kind is Kind.FUNCTION:
            tracer.call(closure, Arguments([]), node)
        step = tracer.effect(Op.STEP, node, name, args.after(receiver))
        step.kind = Kind.UNKNOWN
        return step
    if name == "add_param_group" and first:
        return tracer.effect(Op.CALL, node, name, args.after(receiver))
    if name == "prepare" and "accelerator" in naming.words(receiver.label) and first:
        return first if len(args.positional) == 1 else containers.sequence(tracer, Kind.TUPLE, node, args.positional)
    return None


def _gradient_behind(value: Value) -> Value | None:
    """The tensor `x`, for `x.grad` and `x.grad.data`."""
    made = value.base
    if made.op is Op.CUT:
        made = made.inputs[0].base
    return made.inputs[0] if made.op is Op.GRAD else None


def _scaler_method(tracer: Tracer, scaler: Value, name: str, first: Value, node: ast.AST) -> Value | None:
    if name == "scale":
        value = tracer.computed(Op.MATH, Kind.TENSOR, node, name, (first,), (first,))
    elif name in ("step", "unscale_"):
        value = tracer.effect(Op.STEP if name == "step" else Op.UNSCALE, node, name, Arguments([first]))
    else:
        return None
    value.ref = scaler
    return value
