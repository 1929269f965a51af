"""Block-sparse attention: empty tiles are skipped. A block mask is a reusable mod, or a bit for each 128 x 128 tile.

python examples/sparsity.py
"""

import numpy as np

import attncc


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 1024, 64), np.float32)
    document = attncc.capture(np.arange(1024) // 256)
    mask = attncc.block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 1024, 1024)
    by_mod = attncc.attention(q, k, v, block_mask=mask, causal=True)

    tiles = np.kron(np.eye(4, dtype=bool), np.ones((2, 2), bool))  # the same four documents
    bits = np.packbits(tiles, axis=1, bitorder="little")[None, None]
    by_bits = attncc.attention(q, k, v, block_mask=attncc.BlockMask(bits), causal=True)
    difference = np.abs(by_mod - by_bits).max()
    print(f"by a mod and by bits: largest difference {difference:.1e}")
    assert difference < 1e-5


if __name__ == "__main__":
    main()
