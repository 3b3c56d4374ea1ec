"""PyTorch's RMS norm in place of Transformers' own, which takes a GPU eight kernels."""

import inspect

import torch
from torch import nn


def _as_pytorchs(own: nn.Module) -> nn.RMSNorm | None:
    """None unless it gives the same result. Some norms add one to their weight, or take a gate."""
    weight, epsilon = getattr(own, "weight", None), getattr(own, "variance_epsilon", None)
    if weight is None or epsilon is None or len(inspect.signature(own.forward).parameters) != 1:
        return None
    norm = nn.RMSNorm(weight.shape, epsilon, device="meta")
    norm.weight = weight
    rows = torch.linspace(-1, 3, 2 * weight.numel()).view(2, *weight.shape).to(weight)
    return norm if torch.allclose(norm(rows), own(rows), rtol=4 * torch.finfo(weight.dtype).eps) else None


def fuse_norms(module: nn.Module) -> None:
    for name, own in list(module.named_modules()):
        if norm := _as_pytorchs(own):
            module.set_submodule(name, norm)
