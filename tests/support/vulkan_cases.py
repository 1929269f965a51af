"""Small graphs for the Vulkan targets, and targets for devices that are not here."""

from dataclasses import replace

import numpy as np

import attncc
from attncc import accuracy
from attncc.runtime.vulkan_device import VulkanDevice
from attncc.targets.vulkan import target_for

H100 = VulkanDevice("H100", (32,), ((16, 16, 16), (16, 8, 16), (16, 8, 8)), 49152, 1024, 2**32 - 1)
ARC = VulkanDevice("Arc", (8, 16, 32), ((8, 8, 16),), 65536, 1024, 2**32 - 1)
LAVAPIPE = VulkanDevice("lavapipe", (8,), ((8, 8, 8),), 32768, 1024, 2**27)
TARGETS = {
    "intel-xe": "vulkan:intel-xe",
    "intel-xe2": "vulkan:intel-xe2",
    "generic": "vulkan:generic",
    "16x16x16": target_for(H100),
    "16x8x16": target_for(replace(H100, matrices=((16, 8, 16),))),
}


def capped(g, queries, keys):
    bias = g.tensor("bias", (1, 1, queries, keys))
    return {"scale": 0.123, "score_mod": lambda s, b, h, i, j: 0.8 * np.tanh((s + bias[b, 0, i, j]) / 0.8)}


def masked(g, queries, keys):
    return {
        "bias": g.tensor("bias", (queries, keys), dtype="f32"),
        "mask": g.tensor("m", (queries, keys), dtype="bool"),
    }


def gathered(g, queries, keys):
    table, document = g.tensor("table", (2, 64), dtype="f32"), g.tensor("document", (256,), dtype="i32")
    return {
        "score_mod": lambda s, b, h, i, j: s + table[h, (i - j) % 64],
        "mask_mod": lambda b, h, i, j: document[i] >= document[j],
    }


def graph(dtype, queries, keys, d_qk, d_v=None, more=lambda *_: {}, **options):
    g = attncc.Graph("g", io_dtype=dtype)
    q, k = g.tensor("q", (1, 2, queries, d_qk)), g.tensor("k", (1, 1, keys, d_qk))
    result = g.sdpa(q, k, g.tensor("v", (1, 1, keys, d_v or d_qk)), **options, **more(g, queries, keys))
    g.output(result.o, "o")
    g.output(result.lse, "lse")
    return g


def assert_accurate(g, inputs, outputs):
    found = accuracy.check(g, inputs, outputs)
    assert found.keys() == {"o", "lse"}
    assert all(x.passes for x in found.values()), found
