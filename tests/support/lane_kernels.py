"""Tiny hand-written kernels, for the simulator and for a real GPU. Each reads buffer `in` and writes buffer `out`."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from attncc.dialects.core.types import ir_context
from attncc.dialects.module import parse
from attncc.passes.launch.build_launch import build_launch
from attncc.passes.target import Schedule, Target
from attncc.random_inputs import strided_zeros
from attncc.runtime.arrays import describe
from attncc.simulator import Simulation

SHARED_BYTES = 32768
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "tf32": np.float32}
NO_DEVICE = Target(name="none", driver="", schedule=Schedule.SERIAL, elements=(), rules=(), alignment=16)

MODULE = """
!global = memref<?xELEMENT, #hal.descriptor_type<storage_buffer>>
!shared = memref<SHARED_COUNTxELEMENT, #gpu.address_space<workgroup>>
"tile.kernel"() ({
  %blocks = arith.constant BLOCKS : i32
  %workspace = arith.constant 0 : i64
  "launch.shape"(%blocks, %workspace) {threads = THREADS, subgroup = SUBGROUP} : (i32, i64) -> ()
  %in = "launch.buffer"() {name = "in"} : () -> !global
  %out = "launch.buffer"() {name = "out", written = true} : () -> !global
  %shared = memref.alloc() : !shared
  %thread = gpu.thread_id x
  %block = hal.interface.workgroup.id[0] : index
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  BODY
}) {name = "tiny"} : () -> ()
"""

# `src`, `dst` and `smem` (aligned to 1024) are where the memories start. `in4`, `out4` and `smem4` add 4 bytes for
# each thread before this one, and `in16`, `out16` and `smem16` add 16.
PTX = """
  %in_at = memref.extract_aligned_pointer_as_index %in : !global -> index
  %out_at = memref.extract_aligned_pointer_as_index %out : !global -> index
  %shared_at = memref.extract_aligned_pointer_as_index %shared : !shared -> index
  %src = arith.index_castui %in_at : index to i64
  %dst = arith.index_castui %out_at : index to i64
  %smem = arith.index_castui %shared_at : index to i32
  %tid = arith.index_castui %thread : index to i32
  llvm.inline_asm has_side_effects convergent "{ TEXT }", "l,l,r,r,~{memory}" %src, %dst, %smem, %tid
    : (i64, i64, i32, i32) -> ()
"""
PROLOGUE = """
  .reg .b64 src, dst, wide, in4, in16, out4, out16, w<4>; .reg .b32 smem, smem4, smem16, tid, r<32>; .reg .f32 d<128>;
  .reg .pred leader, first_warp, p;
  mov.b64 src, $0; mov.b64 dst, $1; add.u32 smem, $2, 1023; and.b32 smem, smem, -1024; mov.b32 tid, $3;
  setp.eq.u32 leader, tid, 0; setp.lt.u32 first_warp, tid, 32;
  shl.b32 r0, tid, 2; cvt.u64.u32 wide, r0; add.u64 in4, src, wide; add.u64 out4, dst, wide; add.u32 smem4, smem, r0;
  shl.b32 r0, tid, 4; cvt.u64.u32 wide, r0; add.u64 in16, src, wide; add.u64 out16, dst, wide; add.u32 smem16, smem, r0;
"""


@dataclass(frozen=True)
class Tiny:
    body: str
    threads: int = 32
    chip: str = "sm_90a"
    subgroup: int = 32
    blocks: int = 1
    element: str = "i32"  # of its three memrefs

    def mutated(self, old, new):
        assert old in self.body
        return replace(self, body=self.body.replace(old, new))

    def module(self, target=NO_DEVICE):
        text, size = MODULE, 2 if self.element in ("f16", "bf16") else 4
        for key, value in {**vars(self), "shared_count": SHARED_BYTES // size}.items():
            text = text.replace(key.upper(), str(value))
        module = parse(text)
        build_launch(module, target)
        return module

    def simulation(self):
        with ir_context():
            return Simulation.of(self.module(), self.chip)

    def run(self, data=(), out_bytes=4096):
        """The bytes of `out`, which starts as all ones."""
        return launch(self.simulation(), aligned(as_bytes(data)), aligned(np.zeros(out_bytes, np.uint8)))

    def statistics(self, data):
        launch(simulation := self.simulation(), aligned(as_bytes(data)), np.zeros(0, np.uint8))
        return simulation.statistics


def launch(program, data, out):
    """Runs a tiny kernel as one of the runtime's programs."""
    arrays = {"in": describe("in", data), "out": describe("out", out)}
    ordered = [arrays[buffer.name] for buffer in program.plan.buffers]
    program.prepare(program.plan.sized(arrays, {}, {}, 1), ordered)(ordered)
    return out


def as_bytes(data):
    """Of an array, or of a list of arrays one after another."""
    parts = [data] if isinstance(data, np.ndarray) else data
    return np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8)


def aligned(data):
    array = strided_zeros(data.shape, [1], data.dtype)
    array[:] = data
    return array


def small_integers(shape, type, seed=0):
    """Their products and sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(TYPES[type])


def ptx(text, **options):
    return Tiny(PTX.replace("TEXT", " ".join((PROLOGUE + text).split())), **options)


def names(stem, count, first=0):
    return "{" + ", ".join(f"{stem}{first + n}" for n in range(count)) + "}"


def load_words(stem, count, threads, first=0, word=0):
    """Register `first + n` of each thread, from `in` seen as [word, thread]."""
    return "".join(f"ld.global.b32 {stem}{first + n}, [in4+{4 * threads * (word + n)}];" for n in range(count))


def store_words(stem, count, threads, first=0, word=0):
    return "".join(f"st.global.b32 [out4+{4 * threads * (word + n)}], {stem}{first + n};" for n in range(count))


def words(held):
    """From what the threads hold, [thread, element], to [word, thread]."""
    return np.ascontiguousarray(held).view(np.uint32).T


def fill_shared(size, threads, start=0):
    """Copies `in` from byte `start` on."""
    copy = "ld.global.v4.b32 {{r0, r1, r2, r3}}, [in16+{}]; st.shared.v4.b32 [smem16+{}], {{r0, r1, r2, r3}};"
    return "".join(copy.format(start + at, at) for at in range(0, size, 16 * threads)) + "bar.sync 0;"


def dump_shared(size, threads, start=0):
    copy = "ld.shared.v4.b32 {{r0, r1, r2, r3}}, [smem16+{}]; st.global.v4.b32 [out16+{}], {{r0, r1, r2, r3}};"
    return "".join(copy.format(at, start + at) for at in range(0, size, 16 * threads))


def mma(type, k):
    """`in` holds the words of A, B and C; `out` those of D."""
    a = k * np.dtype(TYPES[type]).itemsize // 8
    return ptx(f"""
        {load_words("r", a + a // 2, 32)} {load_words("d", 4, 32, word=a + a // 2)}
        mma.sync.aligned.m16n8k{k}.row.col.f32.{type}.{type}.f32
            {names("d", 4, 4)}, {names("r", a)}, {names("r", a // 2, a)}, {names("d", 4)};
        {store_words("d", 4, 32, first=4)}""")


def ldmatrix(count, transposed):
    """`in` holds 1024 bytes for shared memory, then each lane's offset into them."""
    return ptx(f"""
        {fill_shared(1024, 32)} ld.global.b32 r8, [in4+1024]; add.u32 r8, r8, smem;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {names("r", count)}, [r8];
        {store_words("r", count, 32)}""")


def stmatrix(count, transposed):
    """`in` is as for `ldmatrix`, and also gives the registers. `out` gets the shared memory."""
    return ptx(f"""
        {fill_shared(1024, 32)} ld.global.b32 r8, [in4+1024]; add.u32 r8, r8, smem; {load_words("r", count, 32)}
        stmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 [r8], {names("r", count)};
        bar.sync 0; {dump_shared(1024, 32)}""")


# Thread t copies t % 16 of its 16 bytes.
PARTIAL_COPY = ptx(f"""
    and.b32 r8, tid, 15; cp.async.cg.shared.global [smem16], [in16], 16, r8;
    cp.async.commit_group; cp.async.wait_group 0; {dump_shared(512, 32)}""")


def descriptor(start, span, leading, stride):
    return np.uint64(start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | {16: 0, 128: 1, 64: 2, 32: 3}[span] << 62)


WGMMA_IMAGE = 16384


def wgmma(type, n, a_from, transpose_b):
    """`in` holds an image of shared memory, two descriptors relative to it (A, B), and from byte 512 on A's words.

    The product is taken twice, so that the second accumulates. `a_from` is registers, shared or transposed.
    """
    a, flags = (names("r", 4), []) if a_from == "registers" else ("w0", [int(a_from == "transposed")])
    flags, k = ("", 8) if type == "tf32" else ("".join(f", {flag}" for flag in [*flags, int(transpose_b)]), 16)
    start = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{type}.{type} {names('d', n // 2)}, {a}, w1"
    return ptx(
        f"""{fill_shared(WGMMA_IMAGE, 128)} fence.proxy.async; bar.sync 0;
        ld.global.v2.b64 {{w0, w1}}, [src+{WGMMA_IMAGE}]; shr.u32 r8, smem, 4; cvt.u64.u32 wide, r8;
        add.u64 w0, w0, wide; add.u64 w1, w1, wide; {load_words("r", 4, 128, word=WGMMA_IMAGE // 512 + 1)}
        wgmma.fence.sync.aligned; {start}, 0, 1, 1{flags}; {start}, 1, 1, 1{flags};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {store_words("d", n // 2, 128)}""",
        threads=128,
    )


def wgmma_input(image, a_descriptor, b_descriptor, a_held):
    return [image, np.array([a_descriptor, b_descriptor] + [0] * 62, np.uint64), words(a_held)]


def wait_for(mbarrier, parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared::cta.b64 p, [{mbarrier}], {parity}; @!p bra again; }}"


def tma(sizes, strides, box, corner, span):
    """One warp builds a map of `in`, as f16, at the start of `out`. The box, as it lands, follows from byte 128."""
    fields = [("global_address", 64, "src"), ("rank", 32, len(sizes) - 1), ("elemtype", 32, 6)]
    fields += [("swizzle_mode", 32, (16, 32, 64, 128).index(span)), ("interleave_layout", 32, 0), ("fill_mode", 32, 0)]
    by_axis = {"global_dim": sizes, "global_stride": strides, "box_dim": box, "element_stride": [1] * len(box)}
    for field, values in by_axis.items():
        fields += [(field, 64 if field == "global_stride" else 32, f"{n}, {x}") for n, x in enumerate(values)]
    replace = "@leader tensormap.replace.tile.{}.shared::cta.b1024.b{} [r8], {};"
    size, rank = 2 * int(np.prod(box)), len(sizes)
    return ptx(f"""
        add.u32 r8, smem, 16384; add.u32 r9, smem, 16512; mov.b32 r0, 0; st.shared.b32 [smem4+16384], r0;
        bar.warp.sync -1; {"".join(replace.format(*field) for field in fields)} bar.warp.sync -1;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [dst], [r8], 128;
        fence.proxy.tensormap::generic.acquire.gpu [dst], 128;
        @leader mbarrier.init.shared::cta.b64 [r9], 1; fence.mbarrier_init.release.cluster; bar.sync 0;
        {"".join(f"mov.b32 r{16 + n}, {x};" for n, x in enumerate(corner))}
        @leader mbarrier.arrive.expect_tx.shared::cta.b64 _, [r9], {size};
        @leader cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes
            [smem], [dst, {names("r", rank, 16)}], [r9];
        {wait_for("r9")} {dump_shared(size, 32, 128)}""")


def scalar(instruction):
    """The instruction takes r1, r2 and r3, from `in`, to r0."""
    return ptx(f"{load_words('r', 3, 32, first=1)} {instruction}; {store_words('r', 1, 32)}")
