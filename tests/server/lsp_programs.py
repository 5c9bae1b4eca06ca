"""The programs that the editor tests work on."""

TRAIN = """\
import torch


def train(model, optimizer, x, y):
    error = (model(x) - y).pow(2).mean()
    penalty = model(x).abs().mean()
    loss = error + penalty.item()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
REPAIRED = TRAIN.replace(".item()", "")

LOSSES = """\
def gap(guess, target):
    return (guess - target).abs().mean().item()
"""
CALLER = """\
import torch
from measures import gap


def train(model, optimizer, x, y, history):
    guess = model(x)
    distance = gap(guess, y)
    loss = guess.pow(2).mean() + distance
    history.append(round(distance, 3))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
