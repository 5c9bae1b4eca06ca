import pytest

from autograd_fix.verify.verdict import Verdict

pytestmark = pytest.mark.torch

PROGRAM = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 2)

    def forward(self, x):
        part = self.net(x).pow(2).mean()
        total = part.log1p()
        return total[None], part[None]


def train(batches):
    model = nn.DataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        total, part = model(x)
        part.register_hook(lambda grad: print(grad.sum().item()))
        optimizer.zero_grad()
        total.sum().backward()
        optimizer.step()
"""
HOOK = "part.register_hook(lambda grad: print(grad.sum().item()))"
TAKEN_OUT = (f"        {HOOK}\n", "")
GUARDED = ("        total = part", f"        if part.requires_grad:\n            {HOOK}\n        total = part")


def test_a_hook_moved_into_forward_is_verified_on_emulated_replicas(judge):
    verification = judge(PROGRAM, TAKEN_OUT, GUARDED)
    assert verification.verdict is Verdict.VERIFIED
    assert any("emulated" in note for note in verification.notes)


def test_parts_returned_as_they_are_lose_their_hooks_only_on_replicas(judge):
    verification = judge(PROGRAM.replace("[None]", ""), TAKEN_OUT, GUARDED)
    assert verification.verdict is Verdict.VERIFIED, verification.reason


def test_a_repair_that_works_on_one_device_only_is_rejected(judge):
    verification = judge(PROGRAM, ("total[None], part[None]", "total, part"))
    assert verification.verdict is Verdict.REJECTED
    assert "works on one device" in verification.reason


def test_an_attribute_set_in_forward_is_lost_on_a_replica(judge):
    kept = ("        total = part", "        self.part = part\n        total = part")
    assert (
        judge(PROGRAM, kept, ("        part.register", "        model.module.part.register")).verdict
        is Verdict.REJECTED
    )


def test_a_hook_needs_its_guard_even_with_no_evaluation_in_sight(judge):
    verification = judge(PROGRAM, TAKEN_OUT, ("        total = part", f"        {HOOK}\n        total = part"))
    assert verification.verdict is Verdict.REJECTED
    assert "cannot register a hook" in verification.reason
