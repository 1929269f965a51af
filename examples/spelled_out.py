"""Attention spelled out as matmuls and a softmax. The compiler fuses it, so its scores never reach memory.

attncc opt <(attncc compile examples/spelled_out.py --emit graph -o -) --passes fuse-attention
python examples/spelled_out.py
"""

import numpy as np

import attncc
from attncc.accuracy import check
from attncc.random_inputs import random_inputs

HEADS, WIDTH, DIM = 4, 96, 32


def layer() -> attncc.Graph:
    g = attncc.Graph("layer")
    x = g.tensor("x", (1, 1, "S", WIDTH))
    q = g.matmul(x, g.tensor("wq", (HEADS, WIDTH, DIM)))
    k, v = (g.matmul(x, g.tensor(name, (WIDTH, DIM))) for name in ("wk", "wv"))  # MQA: one KV head
    position = g.tensor("position", ("S", 1), dtype="i32")

    scores = 30 * np.tanh(g.matmul(q / WIDTH, g.transpose(k)) * DIM**-0.5 / 30)
    weights = g.softmax(np.where(g.transpose(position) <= position, scores, -np.inf))
    g.output(g.matmul(weights, v), "o")
    return g


graph = layer()


def main() -> None:
    inputs = random_inputs(graph, {"S": 600}) | {"position": np.arange(600, dtype=np.int32)[:, None]}
    kernel = attncc.compile(graph, lazy=True)
    found = check(graph, inputs, kernel(**inputs))["o"]
    print(f"largest error {found.error:.3g}, allowed {found.allowed:.3g}")
    assert found.passes
    print(f"workspace at S=8192: {kernel.workspace_size_for(S=8192) / 2**20:.0f} MiB; the scores would take 1024")


if __name__ == "__main__":
    main()
