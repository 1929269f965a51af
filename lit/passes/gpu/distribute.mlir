// RUN: not attncc opt %s --passes distribute --target cuda:sm_80 --split-input-file | FileCheck %s

// Blocks take programs in rotation.
// CHECK-LABEL: module @grid {
// CHECK: %[[N:[a-z0-9_-]+]] = "tile.argument"() {kind = "dim"
// CHECK: scf.for {{.*}} to %[[N]] step
// CHECK: "launch.shape"({{.*}}) {{.*}}threads = 128
module @grid {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %twice = arith.addi %program, %program : i32
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// A lane holds 8 of 32 columns.
// CHECK-LABEL: module @columns {
// CHECK-COUNT-8: math.sqrt
// CHECK-NOT: math.sqrt
// CHECK: launch.shape
module @columns {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %j = "tile.iota"() {axis = 1} : () -> tensor<1x32xi32, "registers">
      %keys = arith.sitofp %j : tensor<1x32xi32, "registers"> to tensor<1x32xf32, "registers">
      %r = math.sqrt %keys : tensor<1x32xf32, "registers">
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// Repeating a row's value costs nothing: the op runs once for each of a lane's 2 rows.
// CHECK-LABEL: module @broadcast {
// CHECK-COUNT-2: math.sqrt
// CHECK-NOT: math.sqrt
// CHECK: launch.shape
module @broadcast {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %i = "tile.iota"() {axis = 0} : () -> tensor<16x1xi32, "registers">
      %rows = arith.sitofp %i : tensor<16x1xi32, "registers"> to tensor<16x1xf32, "registers">
      %all = "tile.broadcast"(%rows) : (tensor<16x1xf32, "registers">) -> tensor<16x32xf32, "registers">
      %r = math.sqrt %all : tensor<16x32xf32, "registers">
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// The four lanes that share a row meet in two shuffles.
// CHECK-LABEL: module @reduce {
// CHECK: shfl.sync.bfly.b32 {{.*}}, 1, 31
// CHECK: shfl.sync.bfly.b32 {{.*}}, 2, 31
// CHECK-NOT: shfl
// CHECK: launch.shape
module @reduce {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %j = "tile.iota"() {axis = 1} : () -> tensor<1x32xi32, "registers">
      %keys = arith.sitofp %j : tensor<1x32xi32, "registers"> to tensor<1x32xf32, "registers">
      %r = "tile.reduce"(%keys) {kind = "sum"} : (tensor<1x32xf32, "registers">) -> tensor<1x1xf32, "registers">
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// The eight groups of lanes that hold different rows meet in three.
// CHECK-LABEL: module @total {
// CHECK: shfl.sync.bfly.b32 {{.*}}, 4, 31
// CHECK: shfl.sync.bfly.b32 {{.*}}, 8, 31
// CHECK: shfl.sync.bfly.b32 {{.*}}, 16, 31
module @total {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %i = "tile.iota"() {axis = 0} : () -> tensor<16x1xi32, "registers">
      %rows = arith.sitofp %i : tensor<16x1xi32, "registers"> to tensor<16x1xf32, "registers">
      %r = "tile.reduce_all"(%rows) {kind = "sum"} : (tensor<16x1xf32, "registers">) -> f32
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @loop_state {
// CHECK: scf.for {{.*}} -> (f32, f32)
module @loop_state {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %i = "tile.iota"() {axis = 0} : () -> tensor<16x1xi32, "registers">
      %rows = arith.sitofp %i : tensor<16x1xi32, "registers"> to tensor<16x1xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %rows) -> tensor<16x1xf32, "registers"> : i32 {
        scf.yield %state : tensor<16x1xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// One thread writes.
// CHECK-LABEL: module @put {
// CHECK: %[[FIRST:[a-z0-9_-]+]] = arith.cmpi eq
// CHECK-NEXT: scf.if %[[FIRST]]
// CHECK: llvm.store
module @put {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %t = "tile.tensor"(%at, %n, %at) {written = true} : (i64, i32, i64) -> memref<?xi32>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      "tile.store_scalar"(%program, %t, %n) : (i32, memref<?xi32>, i32) -> ()
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @workspace {
// CHECK: %[[BYTES:[a-z0-9_-]+]] = "tile.argument"() {kind = "offset"
// CHECK: "launch.shape"(%{{[0-9]+}}, %[[BYTES]])
module @workspace {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.workspace"(%at) : (i64) -> ()
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %twice = arith.addi %program, %program : i32
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.kernel: has no layouts; run assign-layouts before distribute
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.copy_to_shared: cannot be distributed; run allocate-pipelines and the pipelining passes first
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.fill: has no producer to run it
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
    %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
    "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.reduce_all: needs a kernel of one warp; this has 4
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %m_0 = arith.constant 0.0 : f32
    %m = "tile.broadcast"(%m_0) : (f32) -> tensor<64x1xf32, "registers">
    %r = "tile.reduce_all"(%m) {kind = "sum"} : (tensor<64x1xf32, "registers">) -> f32
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: math.exp: a GPU kernel only converts narrow floats; this takes f16 to f16
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<16x16xf16, "registers">
    %r = math.exp %q : tensor<16x16xf16, "registers">
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 16, block_n = 64, warps = 1, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 1},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
