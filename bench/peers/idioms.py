"""Operators as a PyTorch user would write them, at any size. A row gets the one whose results match its own."""

import torch
from torch.nn import functional


def _add_rms_norm(x, residual, gamma):
    total = x + residual
    return total, functional.rms_norm(total, gamma.shape, gamma, 1e-6)


def _group_norm(x, gamma, beta):
    channels = x.flatten(1, 2)
    return functional.group_norm(channels, x.shape[1], gamma.flatten(), beta.flatten()).view_as(x)


def _gemv_int4(x, packed, scale):
    shifts = torch.arange(0, 32, 4, device=x.device, dtype=packed.dtype)
    weights = ((packed[..., None] >> shifts) & 15).to(x.dtype) - 8
    return x @ (weights.view(*scale.shape, -1) * scale[..., None]).flatten(1).T


def _convolution(x, w, bias=None, stride=1, groups=1):
    """Channels last, with the padding that keeps the size."""
    padding = (w.shape[1] // 2, w.shape[2] // 2)
    y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, stride, padding, groups=groups)
    return y.permute(0, 2, 3, 1)


def _attention(q, k, v, is_causal):
    if q.dim() == 3:
        return _attention(q[None], k[None], v[None], is_causal)[0]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)


IDIOMS = {
    "sum": lambda x: x.sum(),
    "row sum": lambda x: x.sum(-1),
    "column sum": lambda x: x.sum(0),
    "row mean": lambda x: x.mean(-1),
    "row maximum": lambda x: x.amax(-1),
    "argmax": lambda x: x.argmax(-1),
    "argmin": lambda x: x.argmin(-1),
    "row var_mean": lambda x: torch.var_mean(x, -1, correction=0),
    "column var_mean": lambda x: torch.var_mean(x, 0, correction=0),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "transpose": lambda x: x.mT.contiguous(),
    "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
    "rms_norm": lambda x, gamma: functional.rms_norm(x, gamma.shape, gamma, 1e-6),
    "add, rms_norm": _add_rms_norm,
    "group_norm": _group_norm,
    "group_norm, silu": lambda x, gamma, beta: functional.silu(_group_norm(x, gamma, beta)),
    "cross_entropy": lambda x, label: functional.cross_entropy(x.float(), label, reduction="none"),
    "matmul": lambda x, w: x @ w,
    "matmul, transposed": lambda x, w: x @ w.mT,
    "linear": lambda x, w, bias: functional.linear(x, w, bias),
    "linear, relu": lambda x, w, bias: functional.linear(x, w, bias).relu(),
    "linear, gelu": lambda x, w, bias: functional.gelu(functional.linear(x, w, bias), approximate="tanh"),
    "linear, silu": lambda x, w, bias: functional.silu(functional.linear(x, w, bias)),
    "gemv, int4": _gemv_int4,
    "convolution": lambda x, w: _convolution(x, w),
    "convolution, relu": lambda x, w, bias: _convolution(x, w, bias).relu(),
    "strided convolution, relu": lambda x, w, bias: _convolution(x, w, bias, 2).relu(),
    "depthwise convolution": lambda x, w: _convolution(x, w.permute(2, 0, 1)[..., None], groups=w.shape[2]),
    "attention": lambda q, k, v: _attention(q, k, v, False),
    "causal attention": lambda q, k, v: _attention(q, k, v, True),
}
