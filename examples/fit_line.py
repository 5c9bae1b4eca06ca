"""Fits a line to points. It runs without an error, and the loss never falls."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 1)
y = 3 * x + 1

model = nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(20):
    error = (model(x) - y).pow(2).mean().item()
    loss = torch.tensor(error, requires_grad=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {error:.4f}")
