"""Walks points downhill on an energy model. The second step raises, because `x.grad` is None."""

import torch
from torch import nn

torch.manual_seed(0)
energy = nn.Sequential(nn.Linear(2, 16), nn.SiLU(), nn.Linear(16, 1))

x = torch.randn(8, 2, requires_grad=True)
for step in range(5):
    total = energy(x).sum()
    total.backward()
    x = x - 0.5 * x.grad
    print(f"step {step}: energy {total.item():.4f}")
