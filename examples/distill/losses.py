import torch
from torch.nn.functional import mse_loss


def layer_loss(features, targets):
    terms = [mse_loss(f, t) for f, t in zip(features, targets, strict=True)]
    return torch.tensor(terms).mean()
