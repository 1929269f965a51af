"""At every level, a module's text holds all of it: the remaining passes make the same of either."""

import pytest

import attncc
from attncc.compiler import pipeline
from attncc.dialects.core.types import ir_context
from attncc.dialects.module import parse, to_text, verify
from attncc.targets import find_target


@pytest.mark.parametrize("name", ["cpu", "cuda:sm_90a"])
@pytest.mark.sampled(1)
def test_the_pipeline_through_text(name):
    g = attncc.Graph("decoding", io_dtype="f16")
    q, kv = g.tensor("q", (1, 2, 1, 32)), g.tensor("kv", (1, 1, 1024, 32))
    g.output(g.sdpa(q, kv, kv, mask_mod=lambda b, h, i, j: j % 3 != 0).o, "o")
    target, text = find_target(name), g.to_mlir()
    with ir_context():
        direct = parse(text)
        for passes in pipeline.LEVELS.values():
            reread = parse(text)
            verify(reread)
            for module in (direct, reread):
                pipeline.run_passes(module, passes, target)
            text = to_text(reread)
            assert text == to_text(direct) == to_text(parse(text))
