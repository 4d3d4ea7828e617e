"""Muon's update. PyTorch's own needs 2.9, and works in bfloat16, which most CPUs do slowly."""

from __future__ import annotations

import torch
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_ADAM_RMS = 0.2


@torch.no_grad()
def update(weight: Tensor, gradient: Tensor, momentum: Tensor, rate: float) -> None:
    """Steps equally far in all directions of the momentum, and about as far as Adam would."""
    momentum.lerp_(gradient, 1 - _MOMENTUM)
    step, tall = gradient.lerp(momentum, _MOMENTUM), weight.shape[0] > weight.shape[1]
    step = (step.T if tall else step) / step.square().sum().sqrt().clamp(min=1e-12)
    first, third, fifth = _POLYNOMIAL
    for _ in range(5):  # Newton-Schulz iteration brings every singular value close to 1
        gram = step @ step.T
        step = step.addmm(gram.addmm(gram, gram, beta=third, alpha=fifth), step, beta=first)
    weight.sub_(step.T if tall else step, alpha=rate * _ADAM_RMS * max(weight.shape) ** 0.5)
