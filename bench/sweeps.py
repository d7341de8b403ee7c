"""Writes a board of shapes and operators that the rules were not tuned to, each with its PyTorch peer.

    python bench/sweeps.py sweeps
    python bench/board.py sweeps shapes operators layers symbolic

The groups are `shapes` (reductions and norms, from one row to a million and with rows from 8 elements to a million),
`operators` (not on the speed board), `layers` (of real transformers and ResNet-50) and `symbolic` (kernels that take
their sizes as arguments, beside peers that are compiled for the one sample).
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from notation import write_module


class Operator(NamedTuple):
    inputs: str
    # In the notation of `write_module`. Inputs are widened to float32 as they are read, and `{k}` is an extent.
    stages: str
    peer: str


_PRODUCT = "p[m, n] += x[m, k] * w[n, k];"
_PADDED = "1 <= P and P <= {H} and 1 <= Q and Q <= {H}"
_ATTENTION = {"h": 32, "i": 2048, "j": 2048, "d": 128, "c": 128}
OPERATORS = {
    "row_sum": Operator("x[i, k]", "s[i] += x[i, k]; y[i]:same = s[i]", "x.sum(1)"),
    "column_sum": Operator("x[i, k]", "s[k] += x[i, k]; y[k]:same = s[k]", "x.sum(0)"),
    "softmax": Operator(
        "x[i, k]",
        "top[i] max= x[i, k]; e[i, k] = T.exp(x[i, k] - top[i]); s[i] += e[i, k]; y[i, k]:same = e[i, k] / s[i]",
        "x.softmax(1)",
    ),
    "layer_norm": Operator(
        "x[i, k] gain[k] bias[k]",
        "s[i] += x[i, k]; d[i, k] = x[i, k] - s[i] / {k}; q[i] += d[i, k] * d[i, k];"
        "y[i, k]:same = d[i, k] * T.rsqrt(q[i] / {k} + 1e-5) * gain[k] + bias[k]",
        "functional.layer_norm(x, gain.shape, gain, bias)",
    ),
    "swiglu": Operator(
        "gate[i, k] up[i, k]",
        "y[i, k]:same = gate[i, k] * T.sigmoid(gate[i, k]) * up[i, k]",
        "functional.silu(gate) * up",
    ),
    "softmax_backward": Operator(
        "p[i, k] g[i, k]",
        "s[i] += p[i, k] * g[i, k]; y[i, k]:same = p[i, k] * (g[i, k] - s[i])",
        "p * (g - (p * g).sum(1, keepdim=True))",
    ),
    "cosine_similarity": Operator(
        "a[i, k] b[i, k]",
        "ab[i] += a[i, k] * b[i, k]; aa[i] += a[i, k] * a[i, k]; bb[i] += b[i, k] * b[i, k];"
        "y[i]:same = ab[i] * T.rsqrt(aa[i] * bb[i])",
        "functional.cosine_similarity(a, b)",
    ),
    "batch_norm": Operator(
        "x[n, c, k] gain[c] bias[c]",
        "s[c] += x[n, c, k]; d[n, c, k] = x[n, c, k] - s[c] / ({n} * {k}); q[c] += d[n, c, k] * d[n, c, k];"
        "y[n, c, k]:same = d[n, c, k] * T.rsqrt(q[c] / ({n} * {k}) + 1e-5) * gain[c] + bias[c]",
        "functional.batch_norm(x, None, None, gain, bias, training=True)",
    ),
    "max_pool": Operator(
        "x[n, P, P, c]",
        "top[n, h, v, c] max= x[n, 2 * h + r, 2 * v + s, c]; y[n, h, v, c]:same = top[n, h, v, c]",
        "functional.max_pool2d(x.permute(0, 3, 1, 2), 3, 2).permute(0, 2, 3, 1)",
    ),
    "cumsum": Operator("x[i, k]", "y[i, k] scan= x[i, k]", "x.cumsum(1)"),
    "distances": Operator(
        "x[m, k] w[n, k]",
        "s[m, n] += T.abs(x[m, k] - w[n, k]); y[m, n]:same = s[m, n]",
        "(x[:, None] - w).abs().sum(2)",
    ),
    "causal_attention": Operator(
        "q[h, i, d] keys[h, j, d] values[h, j, c]",
        "s[h, i, j] += q[h, i, d] * keys[h, j, d];"
        'z[h, i, j] = T.if_then_else(j <= i, s[h, i, j] * 0.088, T.min_value("float32")); top[h, i] max= z[h, i, j];'
        "e[h, i, j] = T.exp(z[h, i, j] - top[h, i]); l[h, i] += e[h, i, j]; p[h, i, j]:same = e[h, i, j] / l[h, i];"
        'o[h, i, c] += T.Cast("float32", p[h, i, j]) * values[h, j, c]; y[h, i, c]:same = o[h, i, c]',
        "functional.scaled_dot_product_attention(q[None], keys[None], values[None], is_causal=True, scale=0.088)",
    ),
    "linear": Operator("x[m, k] w[n, k]", _PRODUCT + "y[m, n]:same = p[m, n]", "functional.linear(x, w)"),
    "linear_bias": Operator(
        "x[m, k] w[n, k] bias[n]", _PRODUCT + "y[m, n]:same = p[m, n] + bias[n]", "functional.linear(x, w, bias)"
    ),
    "linear_relu": Operator(
        "x[m, k] w[n, k] bias[n]",
        _PRODUCT + "y[m, n]:same = T.max(p[m, n] + bias[n], 0.0)",
        "functional.linear(x, w, bias).relu()",
    ),
    "linear_gelu": Operator(
        "x[m, k] w[n, k] bias[n]",
        _PRODUCT + "z[m, n] = p[m, n] + bias[n]; y[m, n]:same = z[m, n] * 0.5 * (1.0 + T.erf(z[m, n] * 0.70710678))",
        "functional.gelu(functional.linear(x, w, bias))",
    ),
    "linear_residual": Operator(
        "x[m, k] w[n, k] skip[m, n]", _PRODUCT + "y[m, n]:same = p[m, n] + skip[m, n]", "skip.addmm(x, w.T)"
    ),
    "gated_linear": Operator(
        "x[m, k] w[n, k] up[n, k]",
        _PRODUCT + "u[m, n] += x[m, k] * up[n, k]; y[m, n]:same = p[m, n] * T.sigmoid(p[m, n]) * u[m, n]",
        "functional.silu(functional.linear(x, w)) * functional.linear(x, up)",
    ),
    "convolution": Operator(
        "x[n, H, H, c] w[o, r, s, c] bias[o]",
        f"padded[n, P, Q, c]:same = T.if_then_else({_PADDED}, x[n, P - 1, Q - 1, c], T.{{dtype}}(0));"
        'p[n, h, v, o] += T.Cast("float32", padded[n, h * {stride} + r, v * {stride} + s, c]) * w[o, r, s, c];'
        "y[n, h, v, o]:same = T.max(p[n, h, v, o] + bias[o], 0.0)",
        "functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), bias, {stride}, 1).relu().permute(0, 2, 3, 1)",
    ),
}


class Row(NamedTuple):
    name: str
    operator: str
    dtype: str
    extents: dict[str, int]
    # The axes whose extent is a symbolic size, and its name.
    symbols: Mapping[str, str] = MappingProxyType({})

    def module(self) -> str:
        inputs, stages, _ = OPERATORS[self.operator]
        stages = stages.format(dtype=self.dtype, **self.extents)
        if self.dtype != "float32":
            # A load that is followed by a comma is the padding's plain copy.
            load = rf"\b({'|'.join(self._names)})\[[^]]*\](?!,\sT\.{self.dtype})"
            stages = re.sub(load, r'T.Cast("float32", \g<0>)', stages)
            stages = re.sub(r":same = (?!T.if_then_else)([^;]*)", rf':same = T.Cast("{self.dtype}", \1)', stages)
        return write_module(inputs, stages, self.extents | self.symbols, self.dtype)

    def peer(self) -> str:
        body = OPERATORS[self.operator].peer.format(**self.extents)
        return f"from torch.nn import functional\n\n\ndef peer({', '.join(self._names)}):\n    return {body}\n"

    @property
    def _names(self) -> list[str]:
        return re.findall(r"(\w+)\[", OPERATORS[self.operator].inputs)


def _shapes() -> Iterator[Row]:
    """Two operators at each shape, so that every operator meets every dtype, and short, middling and long rows."""
    shapes = [(2**20, 8), (262144, 31), (131072, 64), (65536, 127), (32768, 384), (16384, 1021), (4096, 5120)]
    shapes += [(1024, 12289), (128, 50257), (16, 262147), (3, 1000003), (1, 2**20)]
    operators = itertools.cycle(("softmax", "row_sum", "layer_norm", "softmax", "column_sum", "layer_norm", "row_sum"))
    dtypes = itertools.cycle(("float32", "float16", "bfloat16"))
    for rows, columns in shapes:
        for operator, dtype in itertools.islice(zip(operators, dtypes, strict=True), 2):
            yield Row(f"{operator}_{rows}x{columns}_{dtype}", operator, dtype, {"i": rows, "k": columns})


def _operators() -> Iterator[Row]:
    for operator, dtype, extents in (
        ("swiglu", "bfloat16", {"i": 2048, "k": 14336}),
        ("softmax_backward", "float16", {"i": 8192, "k": 2048}),
        ("cosine_similarity", "float32", {"i": 16384, "k": 768}),
        ("batch_norm", "float32", {"n": 32, "c": 256, "k": 784}),
        ("max_pool", "float16", {"n": 32, "P": 113, "h": 56, "v": 56, "c": 64, "r": 3, "s": 3}),
        ("cumsum", "float32", {"i": 4096, "k": 4096}),
        ("distances", "float32", {"m": 4096, "n": 4096, "k": 128}),
        ("causal_attention", "float16", _ATTENTION),
    ):
        yield Row(operator, operator, dtype, extents)
    yield Row("cumsum_logits", "cumsum", "float32", {"i": 32, "k": 128256})


def _layers() -> Iterator[Row]:
    for name, operator, dtype, m, n, k in (
        ("llama_qkv", "linear", "bfloat16", 1, 6144, 4096),
        ("llama_down", "linear", "bfloat16", 8, 4096, 14336),
        ("gpt2_head", "linear", "float16", 64, 50257, 768),
        ("llama_gate_up", "gated_linear", "bfloat16", 128, 14336, 4096),
        ("llama_output", "linear_residual", "bfloat16", 512, 4096, 4096),
        ("llama2_down", "linear", "float16", 2048, 4096, 11008),
        ("vit_qkv", "linear_bias", "float16", 6304, 2304, 768),
        ("resnet_1x1", "linear_relu", "float16", 6272, 256, 1024),
        ("bert_ffn", "linear_gelu", "float16", 16384, 3072, 768),
    ):
        yield Row(f"{name}_m{m}", operator, dtype, {"m": m, "n": n, "k": k})
    for batch, side, channels, stride in ((32, 7, 512, 1), (32, 14, 256, 1), (16, 56, 128, 2)):
        extents = {"n": batch, "H": side, "P": side + 2, "Q": side + 2, "h": side // stride, "v": side // stride}
        extents |= {"o": channels, "r": 3, "s": 3, "c": channels, "stride": stride}
        yield Row(f"resnet_3x3_m{batch * (side // stride) ** 2}", "convolution", "float16", extents)


def _symbolic() -> Iterator[Row]:
    rows, product = {"i": 8192, "k": 4096}, {"m": 2048, "n": 4096, "k": 4096}
    for name, operator, extents, symbols in (
        ("layer_norm_rows", "layer_norm", rows, {"i": "M"}),
        ("softmax_both", "softmax", rows, {"i": "M", "k": "N"}),
        ("swiglu_both", "swiglu", rows, {"i": "M", "k": "N"}),
        ("linear_16_rows", "linear", product | {"m": 16}, {"m": "M"}),
        ("linear_2048_rows", "linear", product, {"m": "M"}),
        ("linear_all", "linear", product, {"m": "M", "n": "N", "k": "K"}),
        ("causal_attention_length", "causal_attention", _ATTENTION, {"i": "M", "j": "M"}),
    ):
        yield Row(name, operator, "float16", extents, symbols)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--with", dest="board", type=Path, help="a board to copy in, so that one run does both")
    options = parser.parse_args()
    folder, index = options.folder, {}
    (folder / "peers").mkdir(parents=True, exist_ok=True)
    if options.board:
        index = json.loads((options.board / "index.json").read_text())
        for path in options.board.rglob("*.py"):
            shutil.copyfile(path, folder / path.relative_to(options.board))
    groups = {"shapes": _shapes(), "operators": _operators(), "layers": _layers(), "symbolic": _symbolic()}
    for group, rows in groups.items():
        for row in rows:
            (folder / f"{row.name}.py").write_text(row.module())
            (folder / "peers" / f"{row.name}.py").write_text(row.peer())
            index[row.name] = {"group": group, "sizes": {name: row.extents[axis] for axis, name in row.symbols.items()}}
    (folder / "index.json").write_text(json.dumps(index, indent=1))


if __name__ == "__main__":
    main()
