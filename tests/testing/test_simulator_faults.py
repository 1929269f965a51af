"""Planted faults. Each kernel here runs cleanly, and each small change to it must be caught, as the right kind."""

import pickle
from dataclasses import replace

import lane_kernels as kernels
import numpy as np
import pytest
from lane_kernels import Tiny, names, ptx, wait_for

import attncc
from attncc.simulator import Kind, SimulationError

DATA = np.arange(4096, dtype=np.uint32) % 251

# Two warps swap words twice through the same shared memory.
SWAP = ptx(
    """xor.b32 r8, smem4, 128; ld.global.b32 r1, [in4]; st.shared.b32 [smem4], r1; bar.sync 1;
    ld.shared.b32 r2, [r8]; bar.sync 2; st.shared.b32 [smem4], r2; bar.sync 3; st.shared.b32 [r8], r1;
    st.global.b32 [out4], r2; shfl.sync.bfly.b32 r3, r2, 1, 31, -1;""",
    threads=64,
)

# Neighbouring lanes of one warp trade words, and all read the first.
LANES = ptx(
    """xor.b32 r8, smem4, 4; cp.async.ca.shared.global [smem4], [in4], 4; cp.async.wait_all; bar.warp.sync -1;
    ld.shared.b32 r1, [r8]; ld.shared.b32 r2, [smem4]; bar.sync 0; st.shared.b32 [smem4], r1; bar.sync 1;
    ld.shared.b32 r1, [smem+124]; bar.sync 2; st.shared.b32 [smem4], r1; ld.shared.b32 r1, [smem4];"""
)

# A kernel that may start before the one in front of it has ended.
EARLY = ptx(
    "griddepcontrol.launch_dependents; st.shared.b32 [smem4], tid; griddepcontrol.wait; ld.global.b32 r1, [in4];"
)

MEMREFS = Tiny(
    """%c63 = arith.constant 63 : index
    %mirror = arith.subi %c63, %thread : index
    %x = memref.load %in[%thread] : !global
    memref.store %x, %shared[%thread] : !shared
    gpu.barrier
    %y = memref.load %shared[%mirror] : !shared
    %share = arith.divui %thread, %c1 : index
    memref.store %y, %out[%thread] : !global""",
    threads=64, chip="gfx1100", blocks=2,
)  # fmt: skip

# A pipeline of two stages, filled by cp.async.
PIPELINE = ptx(
    """xor.b32 r8, smem16, 512;
    cp.async.cg.shared.global [smem16], [in16], 16; cp.async.commit_group;
    cp.async.cg.shared.global [smem16+1024], [in16+1024], 16; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 1; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {r0, r1, r2, r3}, [r8];
    bar.sync 2; cp.async.cg.shared.global [smem16], [in16+2048], 16; cp.async.wait_all;""",
    threads=64, chip="sm_80",
)  # fmt: skip

TMA = kernels.tma([64, 16], [128], [64, 8], [0, 8], 128)
COPY = TMA.body[TMA.body.index("@leader mbarrier.arrive") : TMA.body.index("{ again")]
TMA_TWICE = TMA.mutated(' }", "l', f' fence.proxy.async; {COPY} {wait_for("r9", 1)} }}", "l')

# Threads write B, multiply by it, and write the stage again.
WGMMA = ptx(
    f"""mov.b32 r0, 0; st.shared.b32 [smem4], r0; fence.proxy.async; bar.sync 1;
    shr.u32 r8, smem, 4; or.b32 r8, r8, 0x80000; mov.b64 w0, {{r8, 16}}; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {names("d", 8)}, {{r0, r0, r0, r0}}, w0, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.b32 [out4], d0;
    bar.sync 2; st.shared.b32 [smem4], tid;""",
    threads=128,
)
WAIT = "wgmma.wait_group.sync.aligned 0;"

# As a compiler writes it: the accumulators are values, which pass through the wait.
STRUCT = "!llvm.struct<(f32, f32, f32, f32)>"
ACCUMULATORS = replace(
    WGMMA,
    body=WGMMA.body
    + f"""
    %started = llvm.inline_asm has_side_effects convergent "{{ .reg .b32 a; .reg .b64 b; add.u32 a, $4, 1023; \\
        and.b32 a, a, -1024; shr.u32 a, a, 4; mov.b64 b, {{a, 0}}; fence.proxy.async; bar.sync 0; \\
        wgmma.fence.sync.aligned; \\
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{$0, $1, $2, $3}}, {{a, a, a, a}}, b, 0, 1, 1, 0; \\
        wgmma.commit_group.sync.aligned; }}", "=f,=f,=f,=f,r" %smem : (i32) -> {STRUCT}
    %early = llvm.extractvalue %started[0] : {STRUCT}
    %late = llvm.inline_asm has_side_effects convergent "{WAIT}", "=f,0" %early : (f32) -> f32
    %used = arith.negf %late : f32""".replace("\\\n", ""),
)

# Warp 0 hands a word to warp 1 through an mbarrier.
HANDOVER = ptx(
    f"""add.u32 r9, smem, 256; @leader mbarrier.init.shared::cta.b64 [r9], 1; bar.sync 0;
    @leader st.shared.b32 [smem], tid; @leader mbarrier.arrive.shared::cta.b64 _, [r9];
    {wait_for("r9")} ld.shared.b32 r1, [smem];""",
    threads=64,
)

ROLES = ptx(
    "setp.lt.u32 p, tid, 128; @p setmaxnreg.dec.sync.aligned.u32 24; @!p setmaxnreg.inc.sync.aligned.u32 240;",
    threads=384,
)

FAULTS = [
    (SWAP, "bar.sync 1;", "", Kind.RACE, "thread 0: reads shared .* written by warp 1, with no barrier"),
    (SWAP, "bar.sync 2;", "", Kind.RACE, "overwrites shared .* read by warp 0, with no barrier"),
    (SWAP, "bar.sync 3;", "", Kind.RACE, "writes shared .* written by warp 1, with no barrier"),
    (SWAP, "bar.sync 1;", "bar.arrive 1, 64;", Kind.RACE, "reads shared"),
    (SWAP, "[smem4], r1", "[smem], r1", Kind.RACE, "another thread writes another value to shared"),
    (SWAP, "[out4], r2", "[dst], r2", Kind.RACE, "another thread writes another value to byte 0 of out"),
    (SWAP, "-1;", "-1; @first_warp bar.sync 2;", Kind.DEADLOCK, r"barrier 2 expects 2 warps, and has only \[0\]"),
    (SWAP, "bar.sync 2;", "bar.sync 2, 96;", Kind.DEADLOCK, "barrier 2 expects 3 warps"),
    (SWAP, "bar.sync 2;", "@leader bar.sync 2;", Kind.ILLEGAL, "only some lanes"),
    (SWAP, "bar.sync 2;", "bar.sync 16;", Kind.ILLEGAL, "no barrier 16"),
    (SWAP, "shfl", "@leader shfl", Kind.ILLEGAL, "only some lanes"),
    (SWAP, " convergent", "", Kind.ILLEGAL, "must be convergent"),
    (SWAP, '"l,l,r,r', '"r,l,r,r', Kind.ILLEGAL, "does not suit its constraint"),
    (SWAP, "r2, [r8]", "r2, [r8+4]", Kind.UNWRITTEN, "thread 31: reads 4 bytes"),
    (SWAP, "r2, [r8]", "r2, [r8+32768]", Kind.OUT_OF_BOUNDS, "shared memory is"),
    (SWAP, "r2, [r8]", "r2, [r8+-2048]", Kind.OUT_OF_BOUNDS, "shared memory is"),
    (SWAP, "r2, [r8]", "r2, [r8+2]", Kind.MISALIGNED, "shared address .* not a multiple of 4"),
    (SWAP, "[in4]", "[in4+16132]", Kind.OUT_OF_BOUNDS, "thread 63: 4 bytes at offset 16384 of in, which has 16384"),
    (SWAP, "[in4]", "[in4+-4]", Kind.OUT_OF_BOUNDS, "thread 0: 4 bytes at offset -4 of in"),
    (SWAP, "[in4]", "[wide]", Kind.OUT_OF_BOUNDS, "in no bound buffer"),
    (SWAP, "b32 r1, [in4]", "v2.b32 {r1, r2}, [in4]", Kind.MISALIGNED, "thread 1: global address"),
    (SWAP, "[out4]", "[in4]", Kind.READ_ONLY, "writes to in"),
    (SWAP, "xor.b32", "bfe.u32", Kind.UNMODELLED, "the instruction bfe.u32"),
    (SWAP, "ld.global.b32", "ld.global.acquire.gpu.b32", Kind.UNMODELLED, "the instruction ld.global.acquire"),
    (LANES, "bar.warp.sync -1;", "", Kind.RACE, "thread 0: reads what another lane wrote"),
    (LANES, "bar.sync 0;", "", Kind.RACE, "thread 0: overwrites what another lane read"),
    (LANES, "bar.sync 1;", "", Kind.RACE, "reads what another lane wrote"),
    (LANES, "bar.sync 2;", "", Kind.RACE, "thread 31: overwrites what another lane read"),
    (EARLY, "griddepcontrol.wait;", "", Kind.MISSING_WAIT, "before griddepcontrol.wait"),
    (MEMREFS, "gpu.barrier", "", Kind.RACE, "reads shared"),
    (MEMREFS, "constant 63", "constant 62", Kind.OUT_OF_BOUNDS, "thread 63: 1 at index -1"),
    (MEMREFS, "constant 63", "constant 64", Kind.UNWRITTEN, "thread 0: reads"),
    (MEMREFS, "%y, %out", "%y, %in", Kind.READ_ONLY, "writes to in"),
    (MEMREFS, "load %in", "load %out", Kind.RACE, "block 1, thread 0: byte 0 of out is written by block 0"),
    (MEMREFS, "%thread, %c1", "%thread, %block", Kind.ILLEGAL, "divides by zero"),
    (MEMREFS, "arith.divui %thread, %c1 : index", "math.ctlz %x : i32", Kind.UNMODELLED, "the op math.ctlz"),
    (PIPELINE, "wait_group 1", "wait_group 2", Kind.MISSING_WAIT, "written by a cp.async of warp 1"),
    (PIPELINE, "[r8];", "[r8+1024];", Kind.MISSING_WAIT, "written by a cp.async of warp 1"),
    (PIPELINE, "[in16], 16; cp.async.commit_group;", "[in16], 16;", Kind.MISSING_WAIT, "cp.async"),
    (PIPELINE, "bar.sync 1;", "", Kind.RACE, "written by a cp.async of warp 1, with no barrier"),
    (PIPELINE, "cp.async.wait_group 1; bar.sync 1;", "bar.sync 1; cp.async.wait_group 1;", Kind.RACE, "cp.async"),
    (PIPELINE, "bar.sync 2;", "", Kind.RACE, "overwrites .* read by warp 0"),
    (PIPELINE, "[in16+2048]", "[in16+2056]", Kind.MISALIGNED, "global address"),
    (PIPELINE, "[r8];", "[r8+8];", Kind.MISALIGNED, "not a multiple of 16"),
    (PIPELINE, "bar.sync 2;", "fence.proxy.async;", Kind.ILLEGAL, "needs sm_90"),
    (HANDOVER, wait_for("r9"), "", Kind.RACE, "thread 32: reads"),
    (HANDOVER, "@!p bra again;", "", Kind.UNMODELLED, "again:"),
    (HANDOVER, "[r9], 0;", "[r9], 1;", Kind.DEADLOCK, "in phase 1"),
    (HANDOVER, "[r9], 1; bar", "[r9], 2; bar", Kind.DEADLOCK, "lacks 1 of 2 arrivals"),
    (HANDOVER, "bar.sync 0;", "", Kind.RACE, "no barrier follows this mbarrier's init"),
    (HANDOVER, "_, [r9]", "_, [r9+8]", Kind.UNWRITTEN, "no mbarrier has been initialised"),
    (HANDOVER, "[smem], tid", "[smem+260], tid", Kind.ILLEGAL, "holds an mbarrier"),
    (HANDOVER, "_, [r9];", "_, [r9]; @leader st.shared.b32 [smem], tid;", Kind.RACE, "thread 32: reads"),
    (TMA, wait_for("r9"), "", Kind.MISSING_WAIT, "written by a TMA copy"),
    (TMA, "[r9], 1024;", "[r9], 2048;", Kind.DEADLOCK, "lacks 0 of 1 arrivals and 1024 bytes"),
    (TMA, "[r9], 1024;", "[r9], 0;", Kind.MISSING_WAIT, "written by a TMA copy"),
    (TMA, "fence.mbarrier_init.release.cluster;", "", Kind.MISSING_FENCE, "fence.mbarrier_init"),
    (TMA, "fence.proxy.tensormap::generic.acquire.gpu [dst], 128;", "", Kind.MISSING_FENCE, "acquire"),
    (TMA, "st.shared.b32 [smem4+16384], r0;", "", Kind.UNWRITTEN, "tensormap.replace"),
    (TMA, "bar.warp.sync -1; tensormap.cp", "tensormap.cp", Kind.RACE, "reads what another lane wrote"),
    (TMA, "r8, smem, 16384", "r8, smem, 16448", Kind.MISALIGNED, "the tensor map's address"),
    (TMA, "b64 [r8], 0, 128", "b64 [r8], 0, 136", Kind.MISALIGNED, "stride"),
    (TMA, "b64 [r8], 0, 128", "b64 [r8], 0, -128", Kind.ILLEGAL, "strides"),
    (TMA, "b64 [r8], 0, 128", "b64 [r8], 0, 2048", Kind.OUT_OF_BOUNDS, "of in, which has 16384"),
    (TMA, "r8, smem, 16384;", "r8, smem, 16384; add.u64 src, src, 8;", Kind.MISALIGNED, "the tensor's address"),
    (TMA, "[r8], 1, 16;", "[r8], 1, 0;", Kind.ILLEGAL, "none may be 0"),
    (TMA, "[r8], 1, 8;", "[r8], 1, 257;", Kind.ILLEGAL, "from 1 to 256"),
    (TMA, "[r8], 0, 64;", "[r8], 0, 128;", Kind.ILLEGAL, "more than the swizzle's 128"),
    (TMA, "rank.shared::cta.b1024.b32 [r8], 1", "rank.shared::cta.b1024.b32 [r8], 2", Kind.ILLEGAL, "rank field"),
    (TMA, "[smem], [dst", "[smem+64], [dst", Kind.MISALIGNED, "the box's shared address"),
    (TMA, "mov.b32 r16, 0;", "mov.b32 r16, 4;", Kind.MISALIGNED, "offset in its row"),
    (TMA_TWICE, "fence.proxy.async;", "", Kind.MISSING_FENCE, "overwrites .* no fence.proxy.async"),
    (TMA_TWICE, wait_for("r9", 1), "", Kind.MISSING_WAIT, "ends while a TMA copy"),
    (WGMMA, "fence.proxy.async;", "", Kind.MISSING_FENCE, "reads .* no fence.proxy.async"),
    (WGMMA, "bar.sync 1;", "st.shared.b32 [smem4], r0; bar.sync 1;", Kind.MISSING_FENCE, "reads"),
    (WGMMA, "bar.sync 1;", "", Kind.RACE, "reads shared"),
    (WGMMA, "wgmma.fence.sync.aligned;", "", Kind.MISSING_FENCE, "no wgmma.fence"),
    (WGMMA, WAIT, "", Kind.MISSING_WAIT, "uses a wgmma accumulator"),
    (WGMMA, "aligned 0;", "aligned 1;", Kind.MISSING_WAIT, "uses a wgmma accumulator"),
    (WGMMA, "wgmma.commit_group.sync.aligned;", "", Kind.MISSING_WAIT, "uses a wgmma accumulator"),
    (WGMMA, f"{WAIT} st.global.b32 [out4], d0;", "", Kind.MISSING_WAIT, "overwrites .* read by a wgmma of warp"),
    (WGMMA, "bar.sync 2;", "", Kind.RACE, "overwrites .* read by a wgmma of warp"),
    (WGMMA, "{r8, 16}", "{r8, 32}", Kind.UNWRITTEN, "wgmma.mma_async"),
    (WGMMA, "{r8, 16}", "{r8, tid}", Kind.ILLEGAL, "descriptor of B differs"),
    (WGMMA, "wgmma.mma_async", "@first_warp wgmma.mma_async", Kind.ILLEGAL, "four warps must run each together"),
    (ACCUMULATORS, "negf %late", "negf %early", Kind.MISSING_WAIT, "has not passed through a wait"),
    (ACCUMULATORS, 'aligned 0;", "=f', 'aligned 1;", "=f', Kind.MISSING_WAIT, "arith.negf"),
    (ROLES, "u32 24;", "u32 40;", Kind.DEADLOCK, "have not released enough registers"),
    (ROLES, "u32 24;", "u32 28;", Kind.ILLEGAL, "multiple of 8"),
]  # fmt: skip


@pytest.mark.parametrize(("kernel", "old", "new", "kind", "message"), FAULTS, ids=[fault[-1] for fault in FAULTS])
def test_a_planted_fault_is_caught(kernel, old, new, kind, message):
    kernel.run(DATA)
    with pytest.raises(SimulationError, match=message) as caught:
        kernel.mutated(old, new).run(DATA)
    assert caught.value.kind == kind


def test_every_kind_of_fault_is_planted():
    assert {fault[3] for fault in FAULTS} == set(Kind)


def test_a_proxy_fence_may_follow_the_barrier():
    moved = WGMMA.mutated("fence.proxy.async; bar.sync 1;", "bar.sync 1; fence.proxy.async;")
    np.testing.assert_array_equal(moved.run(DATA), WGMMA.run(DATA))


def test_a_report_names_the_block_the_thread_and_the_op():
    with pytest.raises(attncc.Error) as caught:
        MEMREFS.mutated("%out[%thread]", "%out[%block]").mutated("%y, %out", "%x, %out").run(DATA)
    first_line, second_line = str(pickle.loads(pickle.dumps(caught.value))).splitlines()
    assert first_line.startswith("race: kernel attncc_kernel_0, block 0, thread 0: ")
    assert "memref.store" in second_line
