"""Sequences of different lengths, padded and packed end to end (varlen). NaN in the padding reaches no result.

python examples/variable_lengths.py
"""

import numpy as np

import attncc


def main() -> None:
    lengths, offsets = np.array([12, 20, 8]), np.array([0, 12, 32, 40])
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 4, 1024, 128), np.float32)  # [B, H, S, D] each
    for b, length in enumerate(lengths):
        q[b, :, length:] = k[b, :, length:] = v[b, :, length:] = np.nan
    padded = attncc.attention(q, k, v, causal=True, seq_len_q=lengths, cu_seq_len_kv=offsets)

    def pack(x: np.ndarray) -> np.ndarray:  # to [tokens, H, D]
        return np.concatenate([x[b, :, :length].swapaxes(0, 1) for b, length in enumerate(lengths)])

    packed = attncc.attention(pack(q), pack(k), pack(v), causal=True, cu_seq_len_q=offsets, cu_seq_len_kv=offsets)
    difference = np.abs(packed - pack(padded)).max()
    print(f"padded {padded.shape} and packed {packed.shape}: largest difference {difference:.1e}")
    assert difference < 1e-5 and not padded[0, :, 12:].any()


if __name__ == "__main__":
    main()
