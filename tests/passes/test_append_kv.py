"""The kernel of `append_kv` for GPUs, in the simulator. No index is checked on the host, as with a device's arrays."""

import re

import numpy as np
import pytest
from append_cases import BAD_INDICES, CACHES, KINDS, Kind, check, check_bad_index, draw

from attncc.compiler import pipeline
from attncc.compiler.builder import Builder, target_info
from attncc.dialects.core.types import ir_context
from attncc.frontend.append import graph_of, structure_of
from attncc.interpreter import run_module
from attncc.runtime.runner import Runner
from attncc.simulator.graph import _decoded
from attncc.targets import find_target

TARGETS = ("cuda:sm_90a", "cuda:sm_80", "rocm:gfx942", "rocm:gfx1100", "vulkan:intel-xe2", "vulkan:generic")


def built(given, target):
    structure, bound = structure_of({name: x for name, x in given.items() if x is not None})
    return Builder(graph_of(structure).to_mlir(), find_target(target)), bound


def simulate(given, target="cuda:sm_90a"):
    builder, bound = built(given, target)

    def load(variant, device):
        return _decoded(builder.graph_text, builder.target, variant)

    caches = [bound.pop(name) for name in CACHES if name in bound]
    found = Runner(builder.signature, target_info(builder.target), builder.variants, load, {}).call(bound, {}, caches)
    return found.get("q_rotated"), found.get("seq_len_kv")


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(3)
def test_drawn_calls(target, name):
    for seed in range(2):
        given = draw(KINDS[name], seed, most=2)
        check(given, lambda given=given: simulate(given, target))


def test_the_tile_program_in_the_interpreter():
    given = draw(Kind("slots", True, pairs=16, interleaved=True, rotary="positions"), batch=3)
    builder, _ = built(given, "cuda:sm_90a")
    pages, _, page_size, _ = given["k_cache"].shape
    dims = {"S": len(given["k"]), "pages": pages, "page_size": page_size, "positions": len(given["rotary_cos"])}
    with ir_context():
        module = pipeline.lower(builder.graph_text, builder.target, builder.variants[-1], "tile")
        check(given, lambda: (run_module(module, given, dims), None))


@pytest.mark.parametrize("name", BAD_INDICES)
@pytest.mark.sampled(2)
def test_a_bad_index_stays_inside_the_buffers_and_spares_other_sequences(name):
    check_bad_index(name, simulate)


def test_a_sequence_has_a_length_only_if_all_of_it_was_appended():
    rng, lengths = np.random.default_rng(0), set()
    for _ in range(8):
        given = draw(Kind("rows", packed=True), seed=3, batch=4)
        offsets, starts = given["cu_seq_len_kv"], given["cache_seqlens"]
        starts[:], offsets[rng.integers(5)] = 0, rng.integers(-2, len(given["k"]) + 3)
        for b, length in enumerate(simulate(given)[1].tolist()):
            lengths.add(np.sign(length))
            if length != -1:
                assert length == offsets[b + 1] - offsets[b]
                assert np.array_equal(
                    given["k_cache"][b, :, :length], given["k"][offsets[b] : offsets[b + 1]].swapaxes(0, 1)
                )
    assert lengths >= {-1, 1}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.sampled(1)
def test_the_fullest_call_is_one_launch_of_wide_accesses(packed, interleaved):
    sizes = {"heads": (64, 8), "size": 128, "v_size": 128, "pairs": 64, "interleaved": interleaved}
    kind = Kind(packed=packed, cache="f8e4m3", q="packed" if packed else "padded", descale="tensor", **sizes)
    builder, _ = built(draw(kind), "cuda:sm_90a")
    binary = builder.binary(builder.variants[0])
    ((ptx,), (_,)) = binary.code.values(), binary.plan.launches
    stores = re.findall(rb"st\.global\S*?\.(v\d\.)?[a-z](\d+)", ptx)
    assert [(count, bits) for count, bits in stores if int(count[1:2] or 1) * int(bits) < 64] == [
        (b"", b"32")
    ]  # a length
    assert len(re.findall(rb"ld\.global\S*\.(?:v4\.[a-z]32|v2\.[a-z]64)", ptx)) >= 12


@pytest.mark.parametrize("name", ["slots into i8", "packed into fp8", "interleaved in chosen rows", "odd sizes"])
@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.sampled(1)
def test_it_compiles(target, name):
    builder, _ = built(draw(KINDS[name]), target)
    assert builder.binary(builder.variants[-(name == "odd sizes")]).code
