"""A stack of equal layers, each with tensors of its own."""

import attncc
from attncc import accuracy
from attncc.compiler.builder import Builder
from attncc.targets import find_target


def layers(count, shape, dtype="f32"):
    g = attncc.Graph(io_dtype=dtype)
    x = g.tensor("x", shape)
    for n in range(count):
        k, v = (g.tensor(f"{name}{n}", shape) for name in "kv")
        x = g.sdpa(x, k, v, causal=True).o + v
    g.output(x, "o")
    return g


def plan_of(graph, target):
    builder = Builder(graph.to_mlir(), find_target(target))
    return builder.plan(builder.variants[0])


def assert_right(graph, inputs, outputs):
    measured = accuracy.check(graph, inputs, outputs)
    assert all(x.passes for x in measured.values()), measured
