"""A small model and its data, to be trained on several ranks and in one process alike."""

import torch
from torch import nn

STEPS = 4
ROWS = 12


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 5))


def batch(step, rank=0, size=1):
    """One rank's share of the inputs and targets of a step."""
    data = torch.randn(ROWS, 13, generator=torch.Generator().manual_seed(step))
    return data.chunk(size)[rank].split([8, 5], dim=1)


def backward(model, step, rank=0, size=1):
    inputs, targets = batch(step, rank, size)
    nn.functional.mse_loss(model(inputs), targets).backward()


def train(model, rank=0, size=1, *, optimizer=None, steps=range(STEPS)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3)
    for step in steps:
        optimizer.zero_grad()
        backward(model, step, rank, size)
        optimizer.step()
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_weights(model, alone, **tolerance):
    weights = [whole(parameter.detach()) for parameter in model.parameters()]
    torch.testing.assert_close(weights, [p.detach() for p in alone.parameters()], **tolerance)
