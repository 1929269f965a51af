// RUN: attncc opt %s --passes pipeline-copies --target cuda:sm_80 --split-input-file | FileCheck %s

// It is fetched before the loop, if that runs.
// CHECK-LABEL: module @first_tile {
// CHECK: ^bb0(%[[FIRST:[a-z0-9_-]+]]: i32)
// CHECK: %[[RUNS:[a-z0-9_-]+]] = arith.cmpi slt, %[[FIRST]],
// CHECK-NEXT: scf.if %[[RUNS]]
// CHECK: %[[ROW:[a-z0-9_-]+]] = arith.muli %[[FIRST]],
// CHECK-NEXT: "sched.start_fill"(%{{[0-9]+}}, %[[ROW]],
// CHECK-NEXT: "sched.finish_fill"
// CHECK: scf.for
module @first_tile {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        %row = arith.muli %j, %n : i32
        "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// One barrier a step. The last step fetches its own tile again.
// CHECK-LABEL: module @next_tile {
// CHECK: scf.for %[[J:[a-z0-9_-]+]] =
// CHECK-NEXT: %[[NEXT:[a-z0-9_-]+]] = arith.addi %[[J]],
// CHECK: %[[STEP:[a-z0-9_-]+]] = arith.select %{{[0-9]+}}, %[[NEXT]], %[[J]]
// CHECK-NEXT: "sched.barrier"
// CHECK-NEXT: %[[ROW:[a-z0-9_-]+]] = arith.muli %[[STEP]],
// CHECK-NEXT: "sched.start_fill"(%{{[0-9]+}}, %[[ROW]],
// CHECK-NOT: "sched.barrier"
// CHECK: "sched.release"
// CHECK-NEXT: "sched.finish_fill"
module @next_tile {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        %row = arith.muli %j, %n : i32
        "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// It is dropped after the loop.
// CHECK-LABEL: module @spare_tile {
// CHECK: %[[RUNS:[a-z0-9_-]+]] = arith.cmpi slt
// CHECK: scf.for
// CHECK: scf.if %[[RUNS]]
// CHECK-NEXT: "sched.acquire"
// CHECK-NEXT: "sched.release"
module @spare_tile {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        %row = arith.muli %j, %n : i32
        "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @one_stage {
// CHECK-NOT: "sched.start_fill"
// CHECK: scf.for
// CHECK: "sched.barrier"
// CHECK-NEXT: "sched.start_fill"
// CHECK-NEXT: "sched.finish_fill"
// CHECK-NEXT: "sched.barrier"
// CHECK-NEXT: "sched.acquire"
module @one_stage {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<1x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        "sched.fill"(%pipeline, %j, %n) : (memref<1x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<1x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<1x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// The next origin is not known before this step ends.
// CHECK-LABEL: module @origin_from_the_state {
// CHECK-NOT: "sched.start_fill"
// CHECK: scf.for
// CHECK: "sched.barrier"
// CHECK-NEXT: "sched.start_fill"
// CHECK-NEXT: "sched.finish_fill"
// CHECK-NEXT: "sched.barrier"
// CHECK-NEXT: "sched.acquire"
module @origin_from_the_state {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %final = scf.for %j = %program to %n step %n iter_args(%state = %n) -> i32 : i32 {
        "sched.fill"(%pipeline, %state, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
        scf.yield %j : i32
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @other_schedule {
// CHECK-NOT: "sched.barrier"
// CHECK: "sched.fill"
module @other_schedule {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        "sched.fill"(%pipeline, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}
