"""One step of decoding from a paged KV cache, and the same step split-KV: two halves that `attncc.merge` joins.

python examples/paged_decoding.py
"""

import numpy as np

import attncc


def main() -> None:
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, 8, 1, 64), np.float32)  # GQA: four query heads share each KV head
    k, v = rng.standard_normal((2, 96, 2, 16, 64), np.float32)  # 96 pages of 16 keys
    table, lengths = rng.permutation(96).reshape(3, 32), np.array([500, 17, 300])

    def decode(table: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        out, lse = attncc.attention(
            q, k, v, page_table_k=table, page_table_v=table, seq_len_kv=lengths, return_lse=True
        )
        return out, lse

    whole, _ = decode(table, lengths)
    halves = decode(table[:, :16], np.minimum(lengths, 256)), decode(table[:, 16:], np.maximum(lengths - 256, 0))
    merged, _ = attncc.merge([out for out, _ in halves], [lse for _, lse in halves])
    difference = np.abs(merged - whole).max()
    print(f"whole and merged: largest difference {difference:.1e}")
    assert difference < 1e-5


if __name__ == "__main__":
    main()
