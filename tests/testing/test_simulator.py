"""The simulator's models compute what the manuals, NumPy and IREE's own layouts say."""

import ast
from pathlib import Path

import lane_kernels as kernels
import numpy as np
import pytest
from iree.compiler.dialects import iree_gpu
from lane_kernels import TYPES, Tiny, small_integers, words

from attncc import simulator
from attncc.dialects.core.types import ir_context


def iree_layout(intrinsic, fragment, lanes):
    """The rows and columns of each [lane, element] of A (0), B (1) or C (2)."""
    with ir_context():
        attribute = iree_gpu.MMAIntrinsicAttr.get(iree_gpu.MMAIntrinsic[intrinsic])
        layout = iree_gpu.get_single_subgroup_layout(attribute, fragment)
    lane, *place = np.indices((lanes, *layout.outer, *layout.element)).reshape(5, lanes, -1)
    threads = [lane // max(layout.tstrides[axis], 1) % layout.thread[axis] for axis in (0, 1)]
    return tuple((place[n] * layout.thread[n] + threads[n]) * layout.element[n] + place[2 + n] for n in (0, 1))


def operands(m, n, k, type):
    return small_integers((m, k), type, 1), small_integers((k, n), type, 2), small_integers((m, n), "f32", 3)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_mma_sync_agrees_with_irees_layouts(type):
    a, b, c = operands(16, 8, 16, type)
    places = [iree_layout(f"NV_MMA_SYNC_F32_16x8x16_{type.upper()}", fragment, 32) for fragment in range(3)]
    left = a[places[0]].reshape(32, 2, 2, 2).swapaxes(1, 2).reshape(32, 8)  # PTX's registers go down, then across
    out = kernels.mma(type, 16).run([words(left), words(b[places[1]]), words(c[places[2]])], 512)
    np.testing.assert_array_equal(out.view(np.float32).reshape(4, 32).T, (product(a, b) + c)[places[2]])


def test_mma_sync_ignores_the_last_bits_of_tf32():
    a, b, c = operands(16, 8, 8, "tf32")
    group, thread = np.divmod(np.arange(32), 4)
    left = np.array([a[group + down, thread + across] for across in (0, 4) for down in (0, 8)])
    right = np.array([b[thread + down, group] for down in (0, 4)])
    rows, columns = group + np.array([[0], [0], [8], [8]]), 2 * thread + np.array([[0], [1], [0], [1]])
    out = kernels.mma("tf32", 8).run([left * np.float32(1 + 2**-12), right, c[rows, columns]], 512)
    np.testing.assert_array_equal(out.view(np.float32).reshape(4, 32), (product(a, b) + c)[rows, columns])


def amd_kernel(op, m, k, type, chip, lanes, counts):
    """A lane's A, B and C lie in `in` at words 0, 1024 and 2048, 16 words apart."""
    a, c = f"vector<{counts[0]}x{type}>" if counts[0] > 1 else type, f"vector<{counts[2]}xf32>"
    body = """
        %c16 = arith.constant 16 : index
        %c1024 = arith.constant 1024 : index
        %at0 = arith.muli %thread, %c16 : index"""
    for n, held in enumerate((a, a, c)):
        raw = f"vector<{counts[n] * (4 if n == 2 or type == 'f32' else 2) // 4}xi32>"
        body += f"""
            %raw{n} = vector.load %in[%at{n}] : !global, {raw}
            %x{n} = llvm.bitcast %raw{n} : {raw} to {held}
            %at{n + 1} = arith.addi %at{n}, %c1024 : index"""
    body += f"""
        %d = amdgpu.{op} {m}x{m}x{k} %x0 * %x1 + %x2 : {a}, {a}, {c}
        %bits = vector.bitcast %d : {c} to {raw}
        vector.store %bits, %out[%at0] : !global, {raw}"""
    return Tiny(body, lanes, chip, lanes)


def amd_input(held):
    data = np.zeros((3, 64, 16), np.uint32)
    for part, x in zip(data, held, strict=True):
        part[: len(x), : len(words(x))] = words(x).T
    return data


AMD = [
    ("gfx90a", "MFMA", 16, 4, "f32"), ("gfx90a", "MFMA", 16, 16, "f16"), ("gfx942", "MFMA", 16, 16, "bf16"),
    ("gfx942", "MFMA", 32, 8, "f16"), ("gfx90a", "MFMA", 32, 8, "bf16"), ("gfx950", "MFMA", 16, 32, "f16"),
    ("gfx950", "MFMA", 16, 32, "bf16"), ("gfx950", "MFMA", 32, 16, "f16"), ("gfx950", "MFMA", 32, 16, "bf16"),
    ("gfx1100", "WMMAR3", 16, 16, "f16"), ("gfx1100", "WMMAR3", 16, 16, "bf16"),
    ("gfx1201", "WMMAR4", 16, 16, "f16"), ("gfx1201", "WMMAR4", 16, 16, "bf16"),
]  # fmt: skip


@pytest.mark.parametrize(("chip", "family", "m", "k", "type"), AMD)
def test_amd_matrix_instructions_agree_with_irees_layouts(chip, family, m, k, type):
    lanes, (a, b, c) = 64 if family == "MFMA" else 32, operands(m, m, k, type)
    places = [iree_layout(f"{family}_F32_{m}x{m}x{k}_{type.upper()}", fragment, lanes) for fragment in range(3)]
    held = [x[place] for x, place in zip((a, b, c), places, strict=True)]
    kernel = amd_kernel(family[:4].lower(), m, k, type, chip, lanes, [x.shape[1] for x in held])
    found = kernel.run(amd_input(held)).view(np.float32).reshape(64, 16)[:lanes, : held[2].shape[1]]
    np.testing.assert_array_equal(found, (product(a, b) + c)[places[2]])


def test_amd_instructions_that_the_chip_would_get_wrong_are_refused():
    data = amd_input([small_integers((32, 16), "f16")] * 3)
    with pytest.raises(simulator.SimulationError, match="lanes that share an element differ"):
        amd_kernel("wmma", 16, 16, "f16", "gfx1100", 32, [16, 16, 8]).run(data)
    with pytest.raises(simulator.SimulationError, match="on gfx1100 it must have 16"):
        amd_kernel("wmma", 16, 16, "f16", "gfx1100", 32, [8, 8, 8]).run(data)
    with pytest.raises(simulator.SimulationError, match="gfx942 has no mfma 16x16x32"):
        amd_kernel("mfma", 16, 32, "f16", "gfx942", 64, [8, 8, 4]).run(data)


@pytest.mark.parametrize(("subgroup", "m", "n"), [(8, 8, 8), (16, 8, 16), (32, 16, 16)])
def test_cooperative_matrices(subgroup, m, n):
    a, b, c = f'<{m}x16xf16, "AOp">', f'<16x{n}xf16, "BOp">', f'<{m}x{n}xf16, "COp">'
    body = f"""
        %c512 = arith.constant 512 : index
        %three = arith.constant 3.0 : f16
        %a = gpu.subgroup_mma_load_matrix %in[%c0] leadDimension 32 : !global -> !gpu.mma_matrix{a}
        %b = gpu.subgroup_mma_load_matrix %in[%c512] leadDimension 32 transpose : !global -> !gpu.mma_matrix{b}
        %c = gpu.subgroup_mma_constant_matrix %three : !gpu.mma_matrix{c}
        %d = gpu.subgroup_mma_compute %a, %b, %c : !gpu.mma_matrix{a}, !gpu.mma_matrix{b} -> !gpu.mma_matrix{c}
        %e = gpu.subgroup_mma_elementwise mulf %d, %c : (!gpu.mma_matrix{c}, !gpu.mma_matrix{c}) -> !gpu.mma_matrix{c}
        gpu.subgroup_mma_store_matrix %e, %out[%c0] leadDimension {n} : !gpu.mma_matrix{c}, !global"""
    kernel, data = Tiny(body, subgroup, "intel-xe", subgroup, element="f16"), small_integers((2, 16, 32), "f16")
    found = kernel.run(data, 2 * m * n).view(np.float16).reshape(m, n)
    np.testing.assert_array_equal(found, 3 * (product(data[0, :m, :16], data[1, :n, :16].T) + 3))
    with pytest.raises(simulator.SimulationError, match=r"misaligned.*the matrix's stride"):
        kernel.mutated("leadDimension 32", "leadDimension 20").run(data)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transposed):
    image, rows = np.arange(512, dtype=np.uint16).reshape(64, 8), np.random.default_rng(0).permutation(64)[:32]
    out = kernels.ldmatrix(count, transposed).run([image, (16 * rows).astype(np.uint32)], 128 * count)
    matrices = image[rows].reshape(4, 8, 8)[:count]
    np.testing.assert_array_equal(out.view(np.uint16), (matrices.swapaxes(1, 2) if transposed else matrices).ravel())


@pytest.mark.parametrize("transposed", [False, True])
def test_stmatrix(transposed):
    image, rows = np.arange(512, dtype=np.uint16).reshape(64, 8), np.random.default_rng(0).permutation(64)[:32]
    out = kernels.stmatrix(4, transposed).run([image, (16 * rows).astype(np.uint32)], 1024)
    expected, matrices = image.copy(), image[:32].reshape(4, 8, 8)
    expected[rows] = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(32, 8)
    np.testing.assert_array_equal(out.view(np.uint16), expected.ravel())


def swizzled(rows):
    """Rows of 16, 32, 64 or 128 bytes, stored as the manual's figures of the swizzling modes show."""
    chunks = np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), -1, 16)
    across, stored = chunks.shape[1], np.empty_like(chunks)
    for row, chunk in np.ndindex(chunks.shape[:2]):
        stored[row, chunk ^ row // (8 // across) % across] = chunks[row, chunk]
    return stored.ravel()


def stored_operand(matrix, span, transposed, start):
    """`matrix` is [m or n, k]. Returns 8192 bytes and a descriptor."""
    rows, width = matrix.T if transposed else matrix, span // matrix.itemsize
    rows = np.pad(rows.astype(np.float32), ((0, 0), (0, -rows.shape[1] % width))).astype(matrix.dtype)
    panels = [swizzled(rows[:, at : at + width]) for at in range(0, rows.shape[1], width)]
    offsets = len(panels[0]), 8 * span  # to the next panel, and to the next 8 rows
    image = np.concatenate(panels)
    descriptor = kernels.descriptor(start, span, *(offsets[::-1] if transposed and span == 16 else offsets))
    return np.pad(image, (0, 8192 - len(image))), descriptor


@pytest.mark.parametrize("span", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("type", "n", "a_from", "transpose_b"),
    [("f16", 64, "registers", False), ("bf16", 128, "registers", True), ("bf16", 8, "shared", False),
     ("f16", 48, "transposed", True), ("tf32", 24, "shared", False)],
)  # fmt: skip
def test_wgmma(type, n, a_from, transpose_b, span):
    a, b, _ = operands(64, n, 8 if type == "tf32" else 16, type)
    a_image, a_descriptor = stored_operand(a, span, a_from == "transposed", 0)
    b_image, b_descriptor = stored_operand(b.T, span, transpose_b, 8192)

    def held(matrix):
        """From [warp, half, group, block of 8 columns, thread, pair] to [warp, group, thread, block, half, pair]."""
        return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)

    data = kernels.wgmma_input(np.concatenate([a_image, b_image]), a_descriptor, b_descriptor, held(a))
    out = kernels.wgmma(type, n, a_from, transpose_b).run(data, 256 * n)
    np.testing.assert_array_equal(out.view(np.float32).reshape(-1, 128).T, held(2 * product(a, b)))


@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_tma_swizzles_and_fills_with_zeros(span):
    tensor, width = np.arange(1, 1 + 3 * 20 * 72, dtype=np.uint16).reshape(3, 20, 72), span // 2
    kernel = kernels.tma([69, 20, 3], [144, 2880], [width, 32, 1], [72 - width, -4, 2], span)
    expected = np.zeros((32, width), np.uint16)
    expected[4:24, :-3] = tensor[2, :, -width:-3]
    np.testing.assert_array_equal(kernel.run(tensor.ravel()[:-3], 128 + 32 * span)[128:], swizzled(expected))


def test_tma_repeats_along_a_stride_of_zero():
    row = np.arange(32, dtype=np.uint16)
    out = kernels.tma([32, 100], [0], [32, 8], [0, 50], 16).run(row, 128 + 512)
    np.testing.assert_array_equal(out[128:].view(np.uint16), np.tile(row, 8))


def test_cp_async_fills_with_zeros_and_reads_no_further():
    out = kernels.PARTIAL_COPY.run(np.full(511, 7, np.uint8), 512)
    np.testing.assert_array_equal(out.reshape(32, 16), 7 * np.tile(np.tri(16, k=-1), (2, 1)))


LANE = np.arange(32)
X = np.random.default_rng(0).uniform(0.5, 8, (3, 32)).astype(np.float32)
HALFWAY = np.full((3, 32), -1 - 2**-11, np.float32)


@pytest.mark.parametrize(
    ("instruction", "data", "expected"),
    [
        ("shfl.sync.bfly.b32 r0, r1, 5, 31, -1", X, X[0, LANE ^ 5]),
        ("shfl.sync.idx.b32 r0, r1, 2, 0x1c03, -1", X, X[0, LANE // 4 * 4 + 2]),
        ("shfl.sync.down.b32 r0, r1, 3, 31, -1", X, X[0, np.where(LANE < 29, LANE + 3, LANE)]),
        ("shfl.sync.up.b32 r0, r1, 3, 0, -1", X, X[0, np.where(LANE > 2, LANE - 3, LANE)]),
        ("setp.lt.u32 p, tid, 5; vote.sync.ballot.b32 r0, p, -1", X, np.full(32, 31, np.uint32)),
        ("vote.sync.any.pred p, leader, -1; selp.b32 r0, r1, r2, p", X, X[0]),
        ("vote.sync.all.pred p, leader, -1; selp.b32 r0, r1, r2, p", X, X[1]),
        ("mov.b32 r0, r1; @!leader mov.b32 r0, r2", X, np.where(LANE, X[1], X[0])),
        ("mov.b64 w0, {r1, r2}; shr.u64 w0, w0, 32; mov.b64 {r0, r3}, w0", X, X[1]),
        ("prmt.b32 r0, r1, r2, 0x7632", X, X[:2].view(np.uint16)[:, 1::2].T),
        ("cvt.rn.bf16x2.f32 r0, r2, r1", X, X[:2].T.astype(TYPES["bf16"])),
        ("cvt.rn.f16x2.f32 r0, r2, r1", X, X[:2].T.astype(np.float16)),
        ("cvt.rna.tf32.f32 r0, r1", HALFWAY, np.full(32, -1 - 2**-10, np.float32)),
        ("ex2.approx.ftz.f32 r0, r1", np.full_like(X, -130), np.zeros(32, np.float32)),
        ("ex2.approx.f32 r0, r1", np.full_like(X, -130), np.full(32, 2.0**-130, np.float32)),
        ("rcp.approx.ftz.f32 r0, r1", X, 1 / X[0]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_scalar_ptx(instruction, data, expected):
    assert kernels.scalar(instruction).run(data, 128).tobytes() == expected.tobytes()


def test_each_lane_takes_its_own_path():
    body = """
        %c3 = arith.constant 3 : index
        %sum, %last = scf.for %i = %c0 to %thread step %c3 iter_args(%total = %c0, %before = %c1) -> (index, index) {
          %mixed = arith.addi %i, %thread : index
          %bit = arith.andi %mixed, %c1 : index
          %odd = arith.cmpi eq, %bit, %c1 : index
          %next = scf.if %odd -> index {
            %inner = scf.for %j = %c0 to %i step %c1 iter_args(%x = %total) -> index {
              %y = arith.addi %x, %j : index
              scf.yield %y : index
            }
            scf.yield %inner : index
          } else {
            %more = arith.addi %total, %before : index
            scf.yield %more : index
          }
          scf.yield %next, %total : index, index
        }
        %both = arith.addi %sum, %last : index
        %word = arith.index_cast %both : index to i32
        memref.store %word, %out[%thread] : !global"""

    def expected(thread):
        total, before = 0, 1
        for i in range(0, thread, 3):
            total, before = total + (sum(range(i)) if (i + thread) % 2 else before), total
        return total + before

    assert Tiny(body, threads=70).run(out_bytes=280).view(np.int32).tolist() == [expected(n) for n in range(70)]


def test_warps_in_different_branches_take_turns():
    """Warp 0 hands five numbers to warp 1 through one word. Neither can finish its loop alone."""

    def sync(text):
        return f'llvm.inline_asm has_side_effects convergent "{text}", "" : () -> ()'

    body = f"""
        %c5 = arith.constant 5 : index
        %c32 = arith.constant 32 : index
        %zero = arith.constant 0 : i32
        %gives = arith.cmpi ult, %thread, %c32 : index
        %result = scf.if %gives -> i32 {{
          scf.for %i = %c0 to %c5 step %c1 {{
            %x = memref.load %in[%i] : !global
            memref.store %x, %shared[%c0] : !shared
            {sync("bar.arrive 1, 64; bar.sync 2, 64;")}
          }}
          scf.yield %zero : i32
        }} else {{
          %sum = scf.for %i = %c0 to %c5 step %c1 iter_args(%total = %zero) -> i32 {{
            {sync("bar.sync 1, 64;")}
            %x = memref.load %shared[%c0] : !shared
            {sync("bar.arrive 2, 64;")}
            %next = arith.addi %total, %x : i32
            scf.yield %next : i32
          }}
          scf.yield %sum : i32
        }}
        gpu.barrier
        memref.store %result, %out[%thread] : !global"""
    out = Tiny(body, threads=64).run(np.array([1, 10, 100, 1000, 10000], np.int32), 256)
    assert out.view(np.int32).tolist() == [0] * 32 + [11111] * 32


def test_vectors_pointers_and_shuffles():
    body = """
        %base = memref.extract_aligned_pointer_as_index %in : !global -> index
        %address = arith.index_castui %base : index to i64
        %pointer = llvm.inttoptr %address : i64 to !llvm.ptr<1>
        %row = arith.index_cast %thread : index to i32
        %mine = llvm.getelementptr %pointer[%row] : (!llvm.ptr<1>, i32) -> !llvm.ptr<1>, i64
        %next = llvm.getelementptr %mine[8] : (!llvm.ptr<1>) -> !llvm.ptr<1>, i8
        %four = llvm.load %next : !llvm.ptr<1> -> vector<4xf16>
        %first = vector.extract %four[0] : f16 from vector<4xf16>
        %firsts = vector.broadcast %first : f16 to vector<2xf16>
        %mixed = vector.shuffle %four, %firsts [3, 5] : vector<4xf16>, vector<2xf16>
        %tail = vector.extract_strided_slice %four offsets = [1], sizes = [2], strides = [1]
          : vector<4xf16> to vector<2xf16>
        %fused = vector.fma %mixed, %tail, %firsts : vector<2xf16>
        %parts:2 = vector.to_elements %fused : vector<2xf16>
        %swapped = vector.from_elements %parts#1, %parts#0 : vector<2xf16>
        %word = llvm.bitcast %swapped : vector<2xf16> to i32
        %by = arith.constant 33 : i32
        %width = arith.constant 64 : i32
        %other, %valid = gpu.shuffle xor %word, %by, %width : i32
        %most = gpu.subgroup_reduce or %other cluster(size = 2, stride = 4) : (i32) -> i32
        memref.store %most, %out[%thread] : !global"""
    data, lane = small_integers((129, 4), "f16"), np.arange(128)
    a, b, c, d = data[1:].T
    word = np.stack([a * c + a, d * b + a], 1).view(np.int32)[lane ^ 33, 0]
    np.testing.assert_array_equal(Tiny(body, 128, "gfx942", 64).run(data, 512).view(np.int32), word | word[lane ^ 4])


@pytest.mark.parametrize(
    ("chip", "size", "offsets", "on_write", "on_read"),
    [
        ("sm_80", 4, lambda lane: 4 * lane, 0, 0),
        ("sm_80", 4, lambda lane: 0 * lane, 0, 0),  # a broadcast
        ("sm_80", 4, lambda lane: 8 * lane, 1, 1),
        ("sm_80", 4, lambda lane: 128 * lane, 31, 31),
        ("sm_80", 8, lambda lane: 8 * lane, 0, 0),
        ("sm_80", 8, lambda lane: 16 * lane, 2, 2),
        ("sm_80", 16, lambda lane: 128 * lane, 28, 28),
        ("sm_80", 16, lambda lane: 128 * lane + 16 * (lane % 8), 0, 0),
        ("gfx942", 4, lambda lane: 4 * lane, 0, 0),
        ("gfx942", 16, lambda lane: 16 * lane, 0, 0),
        ("gfx942", 16, lambda lane: 128 * lane + 16 * (lane % 8 ^ lane // 16 % 2 * 4), 0, 8),  # lanes 0 and 20 meet
        ("gfx950", 16, lambda lane: 16 * lane, 0, 0),
        ("gfx950", 8, lambda lane: 128 * lane, 60, 30),
    ],
)
def test_bank_conflicts_are_counted(chip, size, offsets, on_write, on_read):
    lanes, vector = 32 if chip == "sm_80" else 64, f"vector<{size // 4}xi32>"
    body = f"""
        %word = memref.load %in[%thread] : !global
        %at = arith.index_cast %word : i32 to index
        %zeros = arith.constant dense<0> : {vector}
        vector.store %zeros, %shared[%at] alignment = {size} : !shared, {vector}
        gpu.barrier
        %x = vector.load %shared[%at] alignment = {size} : !shared, {vector}"""
    found = Tiny(body, lanes, chip, lanes).statistics((offsets(np.arange(lanes)) // 4).astype(np.int32))
    loads = sum(count for op, count in found.conflicts_by_op.items() if "vector.load" in op)
    assert (found.shared_accesses, found.bank_conflicts - loads, loads) == (2, on_write, on_read)


def test_the_models_share_nothing_with_the_code_generator():
    folder, allowed = (
        Path(simulator.__file__).parent,
        {"core.errors", "testing.scalar_ops", "dialects.core.op", "dialects.core.types"},
    )
    models = set(folder.rglob("*.py")) - {folder / "graph.py"}
    allowed |= {".".join(path.relative_to(folder.parent).with_suffix("").parts) for path in models}
    for path in models:
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        modules = {
            f"{x.module}.{x.names[0].name}" if x.module in ("attncc", "attncc.testing") else x.module or ""
            for x in imports
        }
        assert {name.removeprefix("attncc.") for name in modules if name.startswith("attncc")} <= allowed, path
