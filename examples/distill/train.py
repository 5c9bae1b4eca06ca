"""A student learns a teacher's output, but never its layers: the mistake is in losses.py."""

import torch
from losses import layer_loss
from torch import nn
from torch.nn.functional import mse_loss


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.second = nn.Linear(8, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        low = self.first(x).tanh()
        high = self.second(low).tanh()
        return self.head(high), [low, high]


torch.manual_seed(0)
teacher, student = Net(), Net()
optimizer = torch.optim.Adam(student.parameters(), lr=0.02)

for step in range(100):
    x = torch.randn(32, 4)
    with torch.no_grad():
        answer, targets = teacher(x)
    guess, features = student(x)
    layers = layer_loss(features, targets)
    loss = mse_loss(guess, answer) + layers
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: layer loss {layers.item():.4f}")
