"""Right repairs of generated programs are verified, and no corruption of one is."""

import random

import pytest

from autograd_fix.verify.verdict import Verdict

pytestmark = pytest.mark.torch

PROGRAM = """\
import torch
import torch.nn.functional as F
from torch import nn


def train({parameters}):
{setup}    for x, y in loader:
        out = model(x)
        confidence = out.detach().sigmoid()
        first = ({first}).mean(){cuts[0]}
        second = ({second}).mean(){cuts[1]}
        loss = (confidence * (out - y) ** 2).mean() + {weights[0]} * first + {weights[1]} * second
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
TERMS = ["out.softmax(dim=1) * y", "out.cumsum(dim=1).pow(2)", "out.logsumexp(dim=1)", "out.var(dim=1).sqrt()"]
REAL_MODEL = """\
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 5))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""


def generated(seed):
    """A faulty program, the replacements that repair it, and replacements that each spoil the repair."""
    draw = random.Random(seed)
    first, second = draw.sample(TERMS, 2)
    cuts = [draw.choice([".item()", ".data", ".detach()"]) for _ in range(2)]
    setup = draw.choice(["", REAL_MODEL])
    program = PROGRAM.format(
        parameters="loader" if setup else "model, loader, optimizer",
        setup=setup,
        first=first,
        second=second,
        cuts=cuts,
        weights=[draw.choice([0.01, 0.5, 3]) for _ in range(2)],
    )
    repair = [(f"({term}).mean(){cut}", f"({term}).mean()") for term, cut in zip((first, second), cuts, strict=True)]
    term, factor = f"({first}).mean()", draw.choice([0.5, 0.99, 2])
    corruptions = {
        "a factor": (term, f"{factor} * {term}"),
        "a factor on the gradient alone": (term, f"{factor} * {term} + (1 - {factor}) * {term}.detach()"),
        "a sign": (term, f"-{term}"),
        "the sign of the gradient alone": (term, f"2 * {term}.detach() - {term}"),
        "a dimension": (term, term.replace("dim=1", "dim=0")),
        "one cut left in": (term, f"{term}{draw.choice(['.item()', '.detach()'])} + 0"),
        "a deliberate cut removed": ("out.detach().sigmoid()", "out.sigmoid()"),
    }
    return program, repair, corruptions


@pytest.mark.parametrize("seed", range(8))
def test_no_corrupted_repair_is_verified(judge, seed):
    program, repair, corruptions = generated(seed)
    assert judge(program, *repair).verdict is Verdict.VERIFIED
    verdicts = {name: judge(program, *repair, corruption).verdict for name, corruption in corruptions.items()}
    assert verdicts == dict.fromkeys(corruptions, Verdict.REJECTED)
