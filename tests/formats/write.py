"""Writes the files of a new format version: `cd tests/formats && python write.py`. Released ones never change."""

from pathlib import Path

import numpy as np

import attncc
from attncc.dialects.graph import FORMAT_VERSION
from attncc.random_inputs import random_inputs
from attncc.runtime import archive
from attncc.targets.cpu import AVX2, cpu_target

TARGETS = {"cpu": cpu_target(AVX2), "sm_90a": "cuda:sm_90a"}  # AVX2, so that most machines run it as it is
SHAPE = ("B", 2, 80, 16)


def forward():
    g = attncc.Graph("forward", io_dtype="bf16")
    q, k, v = (g.tensor(name, SHAPE, uid=uid) for uid, name in enumerate("qkv", 1))
    gain = attncc.capture(np.array([0.5, 2], np.float32))
    r = g.sdpa(q, k, v, causal=True, score_mod=lambda s, b, h, i, j: 3 * np.tanh(s * gain[h] / 3))
    g.output(r.o, "o", uid=4)
    g.output(r.lse, "lse", uid=5)
    return g


def backward():
    g = attncc.Graph("backward", io_dtype="bf16")
    d_o, q, k, v, o = (g.tensor(name, (1, *SHAPE[1:])) for name in ("d_o", "q", "k", "v", "o"))
    r = g.sdpa_backward(d_o, q, k, v, o, g.tensor("lse", (1, *SHAPE[1:3]), dtype="f32"), causal=True)
    for name in ("dq", "dk", "dv"):
        g.output(getattr(r, name), name)
    return g


def options():
    g = attncc.Graph("options", io_dtype="f16")
    q = g.tensor("q", ("B", 2, 6, 8), strides=("batch", 8, 16, 1))
    k, v = (g.tensor(name, (6, 1, 4, 8)) for name in "kv")
    tensors = {name: g.tensor(name, ("B", 3), dtype="i32") for name in ("page_table_k", "page_table_v")}
    tensors |= {name: g.tensor(name, ("B",), dtype="i32") for name in ("seq_len_q", "seq_len_kv")}
    tensors |= {"bias": g.tensor("bias", (1, 2, 6, 12)), "mask": g.tensor("mask", (1, 1, 6, 12), dtype="bool")}
    tensors |= {"sinks": g.tensor("sinks", (2,), dtype="f32"), "scale": g.tensor("scale", (1,), dtype="f32")}
    numbers = {"alibi": True, "softcap": 5, "window": (7, 1), "align": "bottom_right"}
    numbers |= {"dropout": 0.25, "seed": 2**63 + 1, "offset": 4}
    r = g.sdpa(q, k, v, **tensors, **numbers, mask_mod=lambda b, h, i, j: (i - j) // 2 % 5 != 3, out_dtype="f32")
    for name in ("o", "lse", "max", "sum_exp", "rng_dump", "amax_s", "amax_o"):
        g.output(getattr(r, name), name)
    return g


def serving():
    g = attncc.Graph("serving", io_dtype="bf16")
    q = g.tensor("q", (12, 4, 16))
    k, v = (g.tensor(name, (90, 2, 16), dtype=dtype) for name, dtype in (("k", "i8"), ("v", "f8e4m3")))
    tensors = {name: g.tensor(name, (3, 2), dtype="f32") for name in ("descale_k", "descale_v")}
    for side in ("q", "kv"):
        sizes = {f"seq_len_{side}": 3, f"cu_seq_len_{side}": 4}
        tensors |= {name: g.tensor(name, (size,), dtype="i32") for name, size in sizes.items()}
    g.output(g.sdpa(q, k, v, **tensors).o, "o")
    return g


def nodes():
    g = attncc.Graph("nodes")
    q, k, v = (g.tensor(name, (2, 5, 8)) for name in "qkv")
    scores = np.where(g.tensor("keep", (5, 5), dtype="bool"), g.matmul(q * 0.25, g.transpose(k)), -np.inf)
    g.output(g.matmul(g.softmax(scores), v), "o")
    return g


def main():
    folder = Path(str(max(FORMAT_VERSION, archive.FORMAT_VERSION)))
    folder.mkdir()
    for build in (forward, backward, options, serving, nodes):
        graph = build()
        graph.save(folder / f"{graph.name}.mlir")
        inputs = random_inputs(graph, {"B": 1}) | graph.captured
        values = {f"in.{name}": x.astype(np.float32) if x.dtype.kind == "V" else x for name, x in inputs.items()}
        values |= {f"out.{name}": x.astype(np.float32) for name, x in attncc.reference(graph, **inputs).items()}
        np.savez_compressed(folder / f"{graph.name}.npz", **values)
        for name, target in TARGETS.items() if build in (forward, backward, serving) else ():
            attncc.compile(graph, target).save(folder / f"{graph.name}.{name}.attn")


if __name__ == "__main__":
    main()
