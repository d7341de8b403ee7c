"""Draws a board's results: each row's speed as a multiple of its fastest PyTorch peer's. It needs matplotlib.

python bench/plot.py results/results.jsonl docs/board.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

PEERS = ("eager_us", "default_us", "max-autotune-no-cudagraphs_us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = [row for line in options.results.read_text().splitlines() if "retimed_us" in (row := json.loads(line))]
    names, peers = [row["row"] for row in rows], [min(row[key] for key in PEERS if key in row) for row in rows]

    def speeds(key: str) -> list[float]:
        return [peer / row[key] for peer, row in zip(peers, rows, strict=True)]

    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9}
    figure, axes = plt.subplots(figsize=(10, 3.8), layout="constrained")
    axes.bar(names, speeds("retimed_us"), color="#2b6cb0", label="Loomtune")
    axes.scatter(names, speeds("limit_us"), marker="_", s=220, color="#c05621", label="Hardware limit")
    axes.axhline(1, color="#1a202c", linewidth=1, label="Fastest of PyTorch eager and torch.compile")
    axes.set(ylabel="Speed over the fastest peer", xlim=(-0.7, len(rows) - 0.3))
    axes.spines[["top", "right"]].set_visible(False)
    plt.setp(axes.get_xticklabels(), rotation=45, ha="right", rotation_mode="anchor")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(options.picture, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
