from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from autograd_fix.analysis import timeline
from autograd_fix.analysis.diagnosis import Diagnosis, NoRepair, Repair, Site, quote
from autograd_fix.analysis.reuse import Reuse, reuses
from autograd_fix.analysis.trace import Trace
from autograd_fix.analysis.values import Kind, Op, Value
from autograd_fix.findings import Oracle, Tier
from autograd_fix.rule import Rule

if TYPE_CHECKING:
    from autograd_fix.rewrite.patch import Patch


def find(trace: Trace) -> Iterator[Diagnosis]:
    thrown_away = {value.inputs[0].identity for value in trace.discarded if value.op is Op.CUT}
    for reuse in trace.shared(reuses):
        carriers = list({state.node: state for state in reuse.carriers if state.identity not in thrown_away}.values())
        if carriers:
            yield Diagnosis(
                at=carriers[0],
                message=f"{quote(carriers[0])} still has the graph of the last step, "
                "so backward walks into that step again",
                tier=Tier.SAFE,
                oracle=Oracle.CARRIED,
                faults=carriers,
                sinks=[reuse.second],
                story=[(carriers[0], "carried over"), (reuse.second, "reaches the last step")],
                repairs=[Repair("Detach the state after each step", partial(_repair, reuse, carriers))],
            )


def _repair(reuse: Reuse, carriers: list[Value], patch: Patch) -> None:
    loop = timeline.crossed_loop(reuse.first, reuse.second)
    step = reuse.steps[-1]
    is_at_hand = all(
        isinstance(state.node, ast.Attribute) and state.frame.node is step.frame.node for state in carriers
    )
    frame = loop.frame if loop and not is_at_hand else step.frame
    done: set[str] = set()
    for state in carriers:
        name, bound = _name_in_loop(state, frame.node), state.inputs[0]
        statements = [
            timeline.statement_in(value, next((own for own in value.frame.stack() if own.node is frame.node), frame))
            for value in (step, bound)
        ]
        if None in statements:
            raise NoRepair(f"{quote(state)} is not at hand in the training loop")
        last = max(filter(None, statements), key=lambda statement: statement.lineno)
        if name not in done:
            done.add(name)
            patch.at(Site(frame.module, last)).insert_after(last, [f"{name} = {_detached(name, state)}"])


def _name_in_loop(state: Value, function: ast.AST) -> str:
    text, frame = state.module.text_of(state.node), state.frame
    if frame.node is function:
        return text
    is_own_attribute = isinstance(state.node, ast.Attribute) and frame.receiver and text.startswith("self.")
    if is_own_attribute and frame.caller and frame.caller.frame.node is function and isinstance(frame.call, ast.Call):
        callee = frame.call.func
        owner = callee.value if isinstance(callee, ast.Attribute) and callee.attr == frame.name else callee
        return frame.caller.frame.module.text_of(owner) + text.removeprefix("self")
    raise NoRepair(f"{quote(state)} is not at hand in the training loop")


def _detached(name: str, state: Value) -> str:
    each = f"s.detach() for s in {name}"
    layer = state.base.inputs[0].base.name if state.base.name == "getitem" else state.base.name
    if state.kind is Kind.LIST:
        return f"[{each}]"
    if (
        state.kind is Kind.TUPLE
        or (layer in ("LSTM", "LSTMCell") and state.base.name != layer)
        or state.base.name == "LSTMCell"
    ):
        return f"tuple({each})" if layer != "LSTMCell" or state.base.name == layer else f"{name}.detach()"
    if state.kind is Kind.TENSOR or layer in ("GRU", "GRUCell", "RNN", "RNNCell", "getitem"):
        return f"{name}.detach()"
    return f"tuple({each}) if isinstance({name}, tuple) else {name}.detach()"


RULE = Rule(
    name="state-carries-graph",
    summary="Recurrent state is carried across optimizer steps with its graph.",
    explanation="""\
The next step's backward walks back into the previous step, whose graph is freed and whose weights have changed, and
raises. `retain_graph=True` does not cure that, and resetting the state throws the context away.

The repair detaches the state after each step, so its values carry over. It handles an LSTM's pair. A state that
crosses several chunks before one backward is not reported.""",
    broken="""\
import torch
from torch import nn


def train(chunks):
    rnn = nn.GRU(4, 4)
    optimizer = torch.optim.SGD(rnn.parameters(), lr=0.1)
    hidden = None
    for x, y in chunks:
        out, hidden = rnn(x, hidden)
        optimizer.zero_grad()
        (out - y).pow(2).mean().backward()
        optimizer.step()
""",
    repaired="""\
import torch
from torch import nn


def train(chunks):
    rnn = nn.GRU(4, 4)
    optimizer = torch.optim.SGD(rnn.parameters(), lr=0.1)
    hidden = None
    for x, y in chunks:
        out, hidden = rnn(x, hidden)
        optimizer.zero_grad()
        (out - y).pow(2).mean().backward()
        optimizer.step()
        hidden = hidden.detach()
""",
    find=find,
)
