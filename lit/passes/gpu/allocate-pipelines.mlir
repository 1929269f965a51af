// RUN: not attncc opt %s --passes allocate-pipelines --target cuda:sm_80 --split-input-file | FileCheck %s

// A tile is released after its last use, which for q is the loop.
// CHECK-LABEL: module @lifetimes {
// CHECK: %[[QS:[a-z0-9_-]+]] = "sched.pipeline"
// CHECK: %[[KS:[a-z0-9_-]+]] = "sched.pipeline"
// CHECK: "sched.fill"(%[[QS]],
// CHECK-NEXT: %[[Q:[a-z0-9_-]+]] = "sched.acquire"(%[[QS]])
// CHECK-NEXT: scf.for %[[J:[a-z0-9_-]+]] =
// CHECK-NEXT: "sched.fill"(%[[KS]], %[[J]],
// CHECK-NEXT: %[[K:[a-z0-9_-]+]] = "sched.acquire"(%[[KS]])
// CHECK-NEXT: "tile.matmul"(%[[Q]], %[[K]])
// CHECK-NEXT: "sched.release"(%[[KS]])
// CHECK-NEXT: }
// CHECK-NEXT: "sched.release"(%[[QS]])
module @lifetimes {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
      scf.for %j = %program to %n step %n : i32 {
        %k = "sched.copy_to_shared"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "shared">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// Only what the loop loads gets the tiling's stages. Pipelines lie one after another.
// CHECK-LABEL: module @stages {
// CHECK: offset = 0 : i64} {{.*}} -> memref<1x64x64xf16>
// CHECK-NEXT: offset = 8192 : i64} {{.*}} -> memref<3x64x64xf16>
module @stages {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
      scf.for %j = %program to %n step %n : i32 {
        %k = "sched.copy_to_shared"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "shared">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 3, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// A mod's box gets as many stages as fit.
// CHECK-LABEL: module @spare_memory {
// CHECK: -> memref<2x64x64xf16>
module @spare_memory {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        %box = "sched.copy_to_shared"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
        %read = "sched.load_shared"(%box) : (tensor<64x64xf16, "shared">) -> tensor<64x64xf16, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 3, lhs_in_registers = false}, schedule = "multistage", shared_limit = 20000,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: sched.pipeline: ends at byte 24576, but shared memory holds 20000
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
    scf.for %j = %program to %n step %n : i32 {
      %k = "sched.copy_to_shared"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
      %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "shared">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
    }
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 20000,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
