"""Trains one attention layer, in NumPy, to give each token the one that came three places before it.

Nothing in a token says where it is, so only the mod can solve this: it adds a learned number for each distance.

python examples/learned_mod.py
"""

import numpy as np

import attncc

BATCH, HEADS, LENGTH, SIZE, DELAY, REACH = 8, 2, 48, 16, 3, 12
STEPS, RATE = 150, 0.05


def train() -> tuple[list[float], np.ndarray]:
    """The loss at each step, and the table that was learned."""
    rng = np.random.default_rng(0)
    projections = [rng.standard_normal((HEADS, SIZE, SIZE), np.float32) / SIZE**0.5 for _ in "qkv"]
    table, sharpness = np.zeros((HEADS, REACH), np.float32), np.ones(HEADS, np.float32)
    by_distance, by_head = attncc.capture(table), attncc.capture(sharpness)  # not copies: each call sees the updates

    def learned(score, b, h, i, j):
        return score * by_head[h] + 4 * by_distance[h, np.minimum(i - j, REACH - 1)]  # far keys share a number

    weights, losses = [*projections, sharpness, table], []
    moments = np.zeros((len(weights), 2)).tolist()
    for step in range(1, STEPS + 1):
        x = rng.standard_normal((BATCH, 1, LENGTH, SIZE), np.float32)
        q, k, v = (x @ w for w in projections)
        out, lse = attncc.attention(q, k, v, causal=True, score_mod=learned, return_lse=True)
        error = out.sum(axis=1, keepdims=True) - np.roll(x, DELAY, axis=2)
        error[:, :, :DELAY] = 0
        losses.append(float(np.mean(error**2)))

        d_out = np.broadcast_to(2 * error / error.size, out.shape)
        found = attncc.attention_backward(d_out, q, k, v, out, lse, causal=True, score_mod=learned)
        gradients = [*((x.mT @ d).sum(axis=0) for d in (found.dq, found.dk, found.dv)), *found.captures]
        for w, gradient, moment in zip(weights, gradients, moments, strict=True):  # Adam
            moment[:] = 0.9 * moment[0] + 0.1 * gradient, 0.99 * moment[1] + 0.01 * gradient**2
            w -= RATE * moment[0] / (1 - 0.9**step) / (np.sqrt(moment[1] / (1 - 0.99**step)) + 1e-8)
    return losses, table


def main() -> None:
    losses, table = train()
    print(f"loss {losses[0]:.3f} at first, {losses[-1]:.5f} after {STEPS} steps")
    print(f"the distance that each head prefers: {table.argmax(axis=1).tolist()}")
    assert losses[-1] < losses[0] / 100


if __name__ == "__main__":
    main()
