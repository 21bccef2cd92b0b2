"""Rounding weights so that each error is made up for by those rounded later.

This is the method of GPTQ (Frantar et al., 2022), in the form that needs no matrix inverse.
"""

import torch
from torch import Tensor

_BLOCK = 64


def compensated(weight: Tensor, covariance: Tensor, largest: int) -> Tensor:
    """`weight` has a row for each input, whose covariance is given. Gives whole numbers."""
    order = covariance.diagonal().argsort()
    factor, failed = torch.linalg.cholesky_ex(covariance[order][:, order])
    if failed:
        return weight.round()
    feedback = (factor / factor.diagonal()).T.contiguous()
    exact = weight[order]
    result, errors = exact.clone(), torch.zeros_like(exact)
    for end in range(len(exact), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        result[start:end].addmm_(feedback[start:end, end:], errors[end:])
        for k in reversed(range(start, end)):
            row = result[k].addmv_(errors[k:end].T, feedback[k, k:end])
            torch.sub(exact[k], row.round_().clamp_(-largest, largest), out=errors[k])
    return result[order.argsort()]
