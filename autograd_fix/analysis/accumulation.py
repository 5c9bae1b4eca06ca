"""Sums and lists that are built up in loops: ones that keep every graph, and ones that may stay empty."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from autograd_fix.analysis import containers, naming, optimizers, timeline
from autograd_fix.analysis.modules import last_name
from autograd_fix.analysis.trace import Trace, graph_of, history_of, reachable
from autograd_fix.analysis.values import CONTAINERS, Block, Kind, Op, Value


@dataclass(frozen=True)
class Kept:
    value: Value  # as the training step hands it over
    backward: Value


def kept_graphs(trace: Trace) -> list[Kept]:
    """Values of a training step that are added to something which outlives the step and is never backpropagated."""
    backwards = [
        call for call in timeline.backward_calls(trace) if call.block.loops() and not timeline.retains_graph(call)
    ]
    if not backwards:
        return []
    used = graph_of(*(call.inputs[0] for call in trace.all(Op.BACKWARD)))
    used_nodes = {value.node for value in used}
    trained = {value for value in used if value.op is Op.WEIGHTS or value.leaf}
    found = []
    for holder in (*trace.all(Op.MATH), *trace.all(Op.PACK)):
        if not holder.is_live or holder.node in used_nodes or not holder.block.loops() or not (added := _added(holder)):
            continue
        loops = holder.block.loops()
        step = next((loop for loop in loops if any(timeline.current_pass(call) is loop for call in backwards)), None)
        is_evaluation = step is not loops[0] and any(naming.is_evaluation(name) for name in _names_around(holder))
        step = loops[0] if is_evaluation else step
        if not step or not _outlives(holder, step) or _may_be_backpropagated(trace, holder):
            continue
        for value in (item for part in added for item in _tensors(part) if item.node not in used_nodes):
            if is_evaluation and not trained.isdisjoint(optimizers.sure_graph(trace, value)):
                found.append(Kept(_handed_over(value, holder), backwards[0]))
            own = [
                source
                for source in reachable([value], _plain_inputs)
                if source.op in (Op.MATH, Op.CALL) and not source.leaf
            ]
            calls = [call for call in backwards if timeline.current_pass(call) is step]
            if call := next((call for call in calls if not graph_of(call.inputs[0]).keys().isdisjoint(own)), None):
                found.append(Kept(_handed_over(value, call), call))
    return [kept for kept in found if isinstance(kept.value.node, ast.expr) and kept.value.kind not in CONTAINERS]


def _names_around(holder: Value) -> list[str]:
    loop = holder.block.loops()[0]
    return [holder.frame.name, loop.subject.label if loop.subject else ""]


def _added(holder: Value) -> list[Value]:
    if holder.op is Op.PACK:
        return list(holder.inputs[-1:]) if holder.in_place and holder.name == "append" else []
    if holder.name == "setitem":
        return list(holder.flows[1:])
    is_sum = holder.name == "add" and isinstance(holder.node, ast.AugAssign | ast.BinOp) and len(holder.inputs) == 2
    if is_sum and isinstance(holder.node, ast.BinOp):
        parent = holder.module.parents[holder.node]
        is_sum = isinstance(parent, ast.Assign) and ast.unparse(parent.targets[0]) == ast.unparse(holder.node.left)
    return list(holder.inputs[1:]) if is_sum else []


def _tensors(value: Value) -> list[Value]:
    items = containers.items_of(value) if value.kind in CONTAINERS and value.op is Op.PACK else [value]
    return [item for item in items if item.is_live and not item.leaf]


def _plain_inputs(value: Value) -> tuple[Value, ...]:
    """What code out of sight returns may have no graph, and neither may what a branch converts."""
    may_be_cut = value.op is Op.MERGE and any(option.severed and not option.is_live for option in value.inputs)
    return () if value.op is Op.CALL or may_be_cut or not value.is_live else value.flows


def _outlives(holder: Value, step: Block) -> bool:
    if holder.op is Op.PACK:
        return not timeline.is_within(holder.identity, step) or (
            isinstance(holder.identity.node, ast.Subscript | ast.Call) and holder.identity.block is holder.block
        )
    total = holder.inputs[0]
    starts = [value for value in total.alternatives() if not value.is_live]
    is_new_key = isinstance(total.node, ast.Subscript | ast.Call) and total.base.op is Op.CONSTANT
    return is_new_key or (
        bool(starts) and total.kind is not Kind.ARRAY and not any(timeline.is_within(value, step) for value in starts)
    )


def _may_be_backpropagated(trace: Trace, holder: Value) -> bool:
    if any(pack.name == "clear" and pack.identity is holder.identity for pack in trace.all(Op.PACK)):
        return True  # a buffer that is emptied again, which does not grow either
    onward = reachable([holder], lambda value: [user for user in trace.users(value) if value in user.flows])
    return any(user.op is Op.BACKWARD for value in onward for user in trace.users(value))


def _handed_over(value: Value, backward: Value) -> Value:
    """The operand that carries the graph, in the function that trains rather than inside a meter."""
    frames = {frame.node for frame in backward.frame.stack()}
    while True:
        live = [source for source in value.flows if source.is_live]
        is_wrapping = value.op is Op.MATH and value.name in ("cpu", "mul", "div", "clone")
        is_inside = (
            value.frame.node not in frames and value.op is Op.READ and isinstance(value.inputs[0].node, ast.arg)
        ) or isinstance(value.node, ast.arg)
        if len(live) != 1 or not (is_wrapping or is_inside):
            return value
        value = live[0]


def may_stay_constant(trace: Trace, backward: Value) -> Block | None:
    """The loop or condition that can leave a loss with no term at all."""
    graph = graph_of(backward.inputs[0])
    around = {block.node for block in backward.block.outward()}
    if not backward.inputs[0].is_live or not any(
        block.node not in around
        for value in graph
        if value.name in ("add", "sub", "append")
        for block in value.block.loops()
    ):
        return None
    doubts: dict[Value, Block | None] = {}  # the values that may be constant, and why
    for value in sorted(graph, key=lambda value: value.time):
        constant = [source for source in value.flows if source in doubts or source not in graph]
        why = next((doubts[source] for source in constant if doubts.get(source)), None)
        if not value.is_live:
            doubts[value] = None
        elif value.leaf or not value.flows:
            continue
        elif value.op is Op.MERGE and constant and _is_a_sum(value):
            arms = [block for source in value.flows for block in source.block.outward() if block.node is value.node]
            why = why or next((block for block in arms if _depends_on_the_data(block, around)), None)
            if why:
                doubts[value] = why
        elif len(constant) == len(value.flows):
            doubts[value] = why
        elif _starts_from_nothing(value, constant) and (block := _doubtful(value, around)):
            doubts[value] = block
    doubt = doubts.get(backward.inputs[0])
    return doubt if doubt and not _is_guarded(trace, backward, doubt, doubts) else None


def _is_a_sum(merge: Value) -> bool:
    options = merge.alternatives()
    return all(option.name in ("add", "sub", "append") if option.is_live else not option.grad for option in options)


def _starts_from_nothing(total: Value, constant: list[Value]) -> bool:
    if total.op is Op.PACK:
        return total.name == "append" and all(item.node is total.flows[-1].node for item in total.flows)
    return total.name in ("add", "sub") and total.flows[0] in constant


def _doubtful(term: Value, around: set[ast.AST]) -> Block | None:
    for block in term.block.outward():
        if block.node in around:
            break
        if block.is_loop and _may_be_empty(block):
            return block
        is_skipped = (
            isinstance(block.node, ast.If)
            and block.frame is term.frame
            and block.node not in term.module.ancestors(term.node)
        )
        if (
            is_skipped
            and _depends_on_the_data(block, around)
            and any(isinstance(node, ast.Continue) for node in ast.walk(block.node))
        ):
            return block
    return None


def _depends_on_the_data(arm: Block, around: set[ast.AST]) -> bool:
    """A condition, inside the loop that adds the terms, on what the loop runs over."""
    loop = next(iter(arm.loops()), None)
    if not isinstance(arm.node, ast.If) or loop is None or loop.node in around or arm.subject is None:
        return False
    history = history_of(arm.subject)
    is_per_item = any(value.op is Op.BIND and value.block is loop for value in history)
    return (
        is_per_item
        and any(
            value.op is Op.OUTSIDE and value.kind is not Kind.NUMBER and not value.name.startswith(("use", "args"))
            for value in history
        )
        and not _tests_a_counter(arm.subject)
    )


def _tests_a_counter(test: Value) -> bool:
    reads = [
        value
        for value in reachable([test], lambda value: () if value.op is Op.READ else value.inputs)
        if value.op is Op.READ
    ]
    is_indexing = any(isinstance(node, ast.Subscript | ast.Call) for node in ast.walk(test.node))
    return not is_indexing and any(read.kind is Kind.NUMBER and read.base.op is not Op.CONSTANT for read in reads)


def _may_be_empty(loop: Block) -> bool:
    """Whether the header shows that short data leaves nothing to run over."""
    header = getattr(loop.node, "iter", None)
    if header is None or loop.subject is None:
        return False
    slices = [node for node in ast.walk(header) if isinstance(node, ast.Slice)]
    if any(isinstance(node.lower, ast.Constant) and node.lower.value and not node.upper for node in slices):
        return loop.subject.kind not in CONTAINERS or (loop.subject.base.name == "zip" and not loop.subject.is_live)
    made = loop.subject.base
    if made.name != "range" or not made.inputs:
        return last_name(header) in ("pairwise", "combinations")
    start, stop = (None, made.inputs[0]) if len(made.inputs) == 1 else made.inputs[:2]
    if start is None and stop.base.name in ("getitem", "enumerate") and stop.kind is Kind.NUMBER:
        outer = stop.base.inputs[0].base if stop.base.inputs else stop.base
        return outer.name in ("range", "enumerate") and len(outer.inputs) <= 1  # `range(i)`, where `i` counts from zero
    is_a_length = any(value.op is Op.METADATA and value.name in ("len", "size", "shape") for value in history_of(stop))
    is_shortened = stop.base.name == "sub" or (start is not None and start.constant != 0)
    return is_a_length and is_shortened and any(value.op is Op.OUTSIDE for value in history_of(stop))


def _is_guarded(trace: Trace, backward: Value, doubt: Block, doubts: dict[Value, Block | None]) -> bool:
    """A condition looks at the loss, at a count of its terms, or at the length that the loop depends on."""
    if any(block.node not in (outer.node for outer in doubt.outward()) for block in backward.block.branches()):
        return True
    subject = doubt.subject if doubt.is_loop else next((block.subject for block in doubt.loops()), None)
    lengths = (
        {value.identity for value in history_of(subject) if value.op is Op.READ and value.base.op is not Op.CONSTANT}
        if subject
        else set()
    )
    for test in trace.all(Op.TEST):
        if (
            test.time < backward.time
            and all(block.node is not doubt.node for block in test.block.outward())
            and test is not doubt.subject
            and test.node is not getattr(doubt.node, "test", None)
        ):
            reads = [
                value
                for value in reachable([test], lambda value: () if value.op is Op.READ else value.inputs)
                if value.op is Op.READ
            ]
            if any(
                doubts.get(read.base) or (read.identity in lengths and not timeline.is_within(test, doubt.loops()[0]))
                for read in reads
            ):
                return True
    return False
