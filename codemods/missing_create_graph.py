from __future__ import annotations

from collections.abc import Iterator

from autograd_fix.analysis.cut_reports import diagnose
from autograd_fix.analysis.cuts import cut_paths
from autograd_fix.analysis.diagnosis import Diagnosis
from autograd_fix.analysis.revival import Cause
from autograd_fix.analysis.trace import Trace
from autograd_fix.rule import Rule


def find(trace: Trace) -> Iterator[Diagnosis]:
    for path in trace.shared(cut_paths):
        if path.cause is Cause.NO_GRAPH:
            call = next(cut for cut in path.cuts if cut.name == "autograd.grad")
            yield diagnose(
                trace, path, call, "without `create_graph=True` this gradient is a constant", "Pass `create_graph=True`"
            )


RULE = Rule(
    name="missing-create-graph",
    summary="A penalty is built from a gradient that was taken without `create_graph=True`.",
    explanation="""\
`torch.autograd.grad` returns a constant unless it is asked to record its own work. `retain_graph=True` does not do
that. A gradient penalty or a physics residual built from such a gradient has the right value and trains nothing.

A gradient that is only a weight or a perturbation is meant to be constant, and is not reported.""",
    broken="""\
import torch


def step(critic, optimizer, x):
    x = x.clone().requires_grad_()
    score = critic(x).sum()
    (slope,) = torch.autograd.grad(score, x, retain_graph=True)
    loss = score + 10 * (slope.norm(dim=1) - 1).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    repaired="""\
import torch


def step(critic, optimizer, x):
    x = x.clone().requires_grad_()
    score = critic(x).sum()
    (slope,) = torch.autograd.grad(score, x, retain_graph=True, create_graph=True)
    loss = score + 10 * (slope.norm(dim=1) - 1).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    find=find,
)
