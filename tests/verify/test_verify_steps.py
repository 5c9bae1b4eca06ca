"""Repairs of a training step, whose worth depends on what happens around it."""

import pytest

from autograd_fix.verify.verdict import Verdict

pytestmark = pytest.mark.torch

WARM_UP = """
    import torch

    def train(model, loader):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
        for step, x in enumerate(loader):
            optimizer.zero_grad()
            model(x).mean().backward()
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * (step + 1)
            optimizer.step
"""
BY_HAND = """
    import torch

    def fit(x, y):
        w = torch.zeros(1, requires_grad=True)
        b = torch.zeros(1, requires_grad=True)
        for step in range(100):
            (w * x + b - y).pow(2).mean().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
                b -= 0.1 * b.grad
        return w, b
"""


def test_a_step_must_find_the_rate_that_was_set_for_it(judge):
    assert judge(WARM_UP, ("optimizer.step", "optimizer.step()")).verdict is Verdict.VERIFIED
    early = judge(
        WARM_UP, ("        optimizer.step\n", ""), (".backward()\n", ".backward()\n        optimizer.step()\n")
    )
    assert early.verdict is Verdict.REJECTED
    assert "learning rate" in early.reason


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("b.grad\n", "b.grad\n            w.grad.zero_()\n            b.grad.zero_()\n", Verdict.VERIFIED),
        ("b.grad\n", "b.grad\n            w.grad = b.grad = None\n", Verdict.VERIFIED),
        ("b.grad\n", "b.grad\n            w.grad.zero_()\n", Verdict.REJECTED),
        ("no_grad():\n", "no_grad():\n            w.grad.zero_()\n            b.grad.zero_()\n", Verdict.REJECTED),
    ],
)
def test_descent_by_hand_clears_every_gradient_after_using_it(judge, old, new, verdict):
    assert judge(BY_HAND, (old, new)).verdict is verdict


def test_a_late_clearing_does_not_hide_an_early_clip(judge):
    clip = "        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
    backward, clear = "        model(x).mean().backward()\n", "        optimizer.zero_grad()\n"
    program = "import torch\ndef train(model, optimizer, loader):\n    for x in loader:\n{}        optimizer.step()\n"
    old = clip + backward + clear
    assert judge(program.format(old), (old, clear + backward + clip)).verdict is Verdict.VERIFIED
    assert judge(program.format(old), (old, clear + backward)).verdict is Verdict.REJECTED


def test_a_flag_that_hid_a_no_grad_block_goes_with_it(judge):
    program = """
        import torch

        def train(model, optimizer, loader):
            for x, y in loader:
                with torch.no_grad():
                    guess = model(x)
                loss = (guess - y).pow(2).mean()
                loss.requires_grad = True
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """
    repair = ("with torch.no_grad():\n            guess", "guess"), ("        loss.requires_grad = True\n", "")
    assert judge(program, *repair).verdict is Verdict.VERIFIED


def test_a_flag_that_is_worked_out_from_a_setting_is_not_rejected(judge):
    program = """
        def unfreeze(model, stage):
            for depth, block in enumerate(model.blocks):
                for p in block.parameters():
                    p.require_grad = depth >= len(model.blocks) - stage
    """
    assert judge(program, ("require_grad", "requires_grad")).verdict is not Verdict.REJECTED


def test_bad_sparse_indices_cost_no_verdict(judge):
    program = """
        import torch

        def train(model, optimizer, loader):
            edges = torch.sparse_coo_tensor(torch.tensor([[10**9], [10**9]]), torch.ones(1), (4, 4))
            for x in loader:
                (model(x) @ edges.to_dense()).mean().backward()
                optimizer.step()
    """
    repair = "optimizer.step()\n", "optimizer.step()\n        optimizer.zero_grad()\n"
    assert judge(program, repair).verdict is Verdict.VERIFIED


def test_a_narrow_run_still_builds_its_module(judge):
    program = """
        import torch
        from torch import nn

        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = [nn.Linear(4, 1) for _ in range(2)]

            def forward(self, x):
                return [head(x).sum() for head in self.heads]

        def train(loader):
            for a in "0123456789" * 15:
                for b in "0123456789" * 15:
                    key = a + b
            model = Heads()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for x in loader:
                loss = torch.tensor(model(x), requires_grad=True).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    """
    listed = "[nn.Linear(4, 1) for _ in range(2)]"
    repairs = (listed, f"nn.ModuleList({listed})"), ("tensor(model(x), requires_grad=True)", "stack(model(x))")
    verification = judge(program, *repairs)
    assert verification.verdict is Verdict.VERIFIED, verification.reason
    assert judge(program, repairs[1], (listed, f"tuple({listed})")).verdict is not Verdict.VERIFIED
