// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK-LABEL: module @round_trip {
// CHECK: %[[PIPELINE:[a-z0-9_-]+]] = "sched.pipeline"({{.*}}) {axes = [0, 1], layout = "shared", offset = 0 : i64}
// CHECK: "sched.warp_partitions"
// CHECK-NEXT: "sched.fill"(%[[PIPELINE]],
// CHECK: %[[K:[a-z0-9_-]+]] = "sched.acquire"(%[[PIPELINE]]) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
// CHECK-NEXT: %[[Q:[a-z0-9_-]+]] = "sched.load_shared"(%[[K]])
// CHECK-NEXT: "sched.ping_pong_wait"
// CHECK-NEXT: %[[STARTED:[a-z0-9_-]+]] = "sched.start_matmul"(%[[Q]], %[[K]]) {transposed = true}
// CHECK-NEXT: "sched.ping_pong_arrive"
// CHECK-NEXT: "sched.wait_matmul"(%[[STARTED]]) {pending = 0 : i64}
// CHECK-NEXT: "sched.release"(%[[PIPELINE]])
// CHECK: lane = {{..}}0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], {{.*}}schedule = "warp-specialised"
module @round_trip {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "sched.warp_partitions"() ({
      "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
    }, {
      %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
      %q = "sched.load_shared"(%k) : (tensor<64x64xf16, "shared">) -> tensor<64x64xf16, "registers">
      "sched.ping_pong_wait"() : () -> ()
      %started = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
      "sched.ping_pong_arrive"() : () -> ()
      %s = "sched.wait_matmul"(%started) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
      "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
    }) : () -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.barrier: belongs inside a tile.kernel
"sched.barrier"() : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.load: gives tensor<64x64xf16>; its layout must be one of registers, shared
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.copy_to_shared: gives a tile in shared memory
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.load_shared: moves a tile from shared memory to registers
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %r = "sched.load_shared"(%q) : (tensor<64x64xf16, "registers">) -> tensor<64x64xf16, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.load_shared: keeps the tile's shape and element type
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
  %r = "sched.load_shared"(%k) : (tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.convert: moves a tile between registers and matrices
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %r = "sched.convert"(%q) : (tensor<64x64xf16, "registers">) -> tensor<64x64xf16, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.convert: keeps the tile's shape and element type
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %r = "sched.convert"(%q) : (tensor<64x64xf16, "registers">) -> tensor<64x64xf32, "matrices">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true},
               matrices = {space = "matrices", rows = 16, columns = 16, depth = 16, warps = 4}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: needs a tile.tensor or a tile.view
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%n) {axes = [0, 1], layout = "shared", offset = 0} : (i32) -> memref<2x64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: gives [stages, rows, columns]
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: 'registers' is not a layout of shared memory
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "registers", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: ends at byte 73728, but shared memory holds 65536
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<9x64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: overlaps an earlier pipeline
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  %other = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 8192} : (memref<?x?xf16>) -> memref<2x64x64xf16>
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: is acquired but never filled: the wait would not end
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
  "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.release: needs a sched.pipeline
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "sched.release"(%x) : (memref<?x?xf16>) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.fill: needs an origin of 2 i32 indices
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.fill"(%pipeline, %n) : (memref<2x64x64xf16>, i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.start_fill: must be followed by sched.finish_fill of its pipeline, in the same block
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.start_fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  "sched.start_fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  "sched.finish_fill"(%pipeline) : (memref<2x64x64xf16>) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.acquire: must give the pipeline's tile, tensor<64x64xf16, "shared">
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "registers">
  "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.acquire: must be followed by sched.release of its pipeline, in the same block
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.start_matmul: rhs must be in shared memory
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %started = "sched.start_matmul"(%q, %q) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "registers">) -> tensor<64x64xf32, "registers">
  %s = "sched.wait_matmul"(%started) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.start_matmul: must be used by one sched.wait_matmul and nothing else
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
  %started = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
  %early = math.exp %started : tensor<64x64xf32, "registers">
  %s = "sched.wait_matmul"(%started) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.wait_matmul: needs a sched.start_matmul of its block
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %s = "sched.wait_matmul"(%q) {pending = 0} : (tensor<64x64xf16, "registers">) -> tensor<64x64xf16, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.wait_matmul: leaves 1 pending, but only 0 started after it
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
  %started = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
  %s = "sched.wait_matmul"(%started) {pending = 1} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.wait_matmul: gives the product's type
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %q_0 = arith.constant 0.0 : f16
  %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
  %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
  %started = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
  %s = "sched.wait_matmul"(%started) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf16, "registers">
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.warp_partitions: only the producer fills
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.warp_partitions"() ({
    "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  }, {
    "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
  }) : () -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.warp_partitions: only the consumers acquire
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "sched.warp_partitions"() ({
    "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
    %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
    "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
  }, {
    "sched.barrier"() : () -> ()
  }) : () -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.ping_pong_wait: must be followed by sched.ping_pong_arrive, in the same block
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "sched.ping_pong_arrive"() : () -> ()
  "sched.ping_pong_wait"() : () -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.send: takes scalars and tiles in registers
"tile.kernel"() ({
  %rows = "tile.iota"() {axis = 0} : () -> tensor<64x1xi32, "shared">
  "sched.send"(%rows) : (tensor<64x1xi32, "shared">) -> ()
}) {name = "k", layouts = {shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.receive: gives types that no sched.send takes
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  "sched.send"(%n) : (i32) -> ()
  %got = "sched.receive"() : () -> f32
}) {name = "k"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.has_rows: takes an i32 and gives an i1
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %has = "sched.has_rows"(%n) : (i32) -> i32
}) {name = "k"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.share_rows: takes a tile in registers and keeps its type
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %shared = "sched.share_rows"(%n) : (i32) -> i32
}) {name = "k"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.write_dq: needs a tile.tensor in fragment order
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  "sched.write_dq"(%n, %n) {shape = [64, 64]} : (i32, i32) -> ()
}) {name = "k"} : () -> ()
