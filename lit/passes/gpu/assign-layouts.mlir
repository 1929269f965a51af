// RUN: not attncc opt %s --passes assign-layouts --target cuda:sm_90a --split-input-file | FileCheck %s

// Loaded operands are in shared memory, and the product is in registers.
// CHECK-LABEL: module @operands {
// CHECK: %[[Q:[a-z0-9_-]+]] = "sched.copy_to_shared"({{.*}}) -> tensor<64x64xf16, "[[SHARED:shared[0-9]+]]">
// CHECK: %[[K:[a-z0-9_-]+]] = "sched.copy_to_shared"
// CHECK: "tile.matmul"(%[[Q]], %[[K]]) {{.*}} -> tensor<64x64xf32, "registers">
// CHECK: [[SHARED]] = {padding = 0 : i64, row_bytes = 128 : i64, space = "shared", swizzled = true}{{.*}}schedule = "warp-specialised"
module @operands {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}

// -----

// It is read once, before the loop.
// CHECK-LABEL: module @lhs_in_registers {
// CHECK: %[[STAGED:[a-z0-9_-]+]] = "sched.copy_to_shared"
// CHECK-NEXT: %[[Q:[a-z0-9_-]+]] = "sched.load_shared"(%[[STAGED]])
// CHECK: scf.for
// CHECK: "tile.matmul"(%[[Q]],
module @lhs_in_registers {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = true}} : () -> ()
}

// -----

// The copy converts, so the conversion is erased.
// CHECK-LABEL: module @conversion {
// CHECK: %[[K:[a-z0-9_-]+]] = "sched.copy_to_shared"({{.*}}) -> tensor<64x64xf32,
// CHECK-NOT: arith.extf
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[K]])
module @conversion {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f32
      %q = "tile.broadcast"(%q_0) : (f32) -> tensor<64x64xf32>
      %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      %wide = arith.extf %k : tensor<64x64xf16> to tensor<64x64xf32>
      %s = "tile.matmul"(%q, %wide) {transposed = true} : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}

// -----

// It is copied where it was loaded, and moved to registers as late as possible.
// CHECK-LABEL: module @tile_of_a_mod {
// CHECK: scf.for
// CHECK: "sched.copy_to_shared"
// CHECK: %[[BIAS:[a-z0-9_-]+]] = "sched.copy_to_shared"
// CHECK: "tile.matmul"
// CHECK-NEXT: %[[READ:[a-z0-9_-]+]] = "sched.load_shared"(%[[BIAS]])
// CHECK-NEXT: arith.extf %[[READ]]
module @tile_of_a_mod {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %bias = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
        %wide = arith.extf %bias : tensor<64x64xf16> to tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}

// -----

// It cannot be copied asynchronously.
// CHECK-LABEL: module @unaligned_box {
// CHECK: %[[BIAS:[a-z0-9_-]+]] = "tile.load"({{.*}}) -> tensor<64x64xf16, "registers">
// CHECK: arith.extf %[[BIAS]]
module @unaligned_box {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %bias = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
        %wide = arith.extf %bias : tensor<64x64xf16> to tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}

// -----

// A row vector goes through shared memory too, with no swizzle, and is read where it was loaded.
// CHECK-LABEL: module @whole_row {
// CHECK: scf.for
// CHECK: %[[ROW:[a-z0-9_-]+]] = "sched.copy_to_shared"({{.*}}) {axes = [-1, 1]} {{.*}} -> tensor<1x64xf32, "[[SHARED:shared[0-9]+]]">
// CHECK-NEXT: %[[READ:[a-z0-9_-]+]] = "sched.load_shared"(%[[ROW]])
// CHECK-NEXT: "tile.matmul"
// CHECK-NEXT: arith.negf %[[READ]]
// CHECK: [[SHARED]] = {padding = 768 : i64, row_bytes = 256 : i64, space = "shared", swizzled = false}
module @whole_row {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %width = arith.constant 64 : i32
    %terms = "tile.tensor"(%at, %n, %width, %at, %at) {name = "terms", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x64xf32>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %term = "tile.load"(%terms, %j, %n) {axes = [-1, 1]} : (memref<?x64xf32>, i32, i32) -> tensor<1x64xf32>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
        %minus = arith.negf %term : tensor<1x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, tma_row_vectors = true}} : () -> ()
}

// -----

// CHECK-LABEL: module @part_of_a_row {
// CHECK: %[[ROW:[a-z0-9_-]+]] = "tile.load"({{.*}}) -> tensor<1x64xf32, "registers">
// CHECK: arith.negf %[[ROW]]
module @part_of_a_row {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %width = arith.constant 128 : i32
    %terms = "tile.tensor"(%at, %n, %width, %at, %at) {name = "terms", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x128xf32>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %term = "tile.load"(%terms, %j, %n) {axes = [-1, 1]} : (memref<?x128xf32>, i32, i32) -> tensor<1x64xf32>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
        %minus = arith.negf %term : tensor<1x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, tma_row_vectors = true}} : () -> ()
}

// -----

// A scalar has no axis for TMA to copy along.
// CHECK-LABEL: module @scalar {
// CHECK: %[[SCALAR:[a-z0-9_-]+]] = "tile.load"({{.*}}) -> tensor<1x1xf32, "registers">
// CHECK: arith.negf %[[SCALAR]]
module @scalar {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %terms = "tile.tensor"(%at) {name = "terms", alignment = 16} : (i64) -> memref<f32>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %term = "tile.load"(%terms) {axes = [-1, -1]} : (memref<f32>) -> tensor<1x1xf32>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
        %minus = arith.negf %term : tensor<1x1xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, tma_row_vectors = true}} : () -> ()
}

// -----

// CHECK-LABEL: module @loop_state {
// CHECK: scf.for {{.*}} -> (tensor<64x1xf32, "registers">)
module @loop_state {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %m_0 = arith.constant 0.0 : f32
      %m = "tile.broadcast"(%m_0) : (f32) -> tensor<64x1xf32>
      %final = scf.for %j = %program to %n step %n iter_args(%state = %m) -> tensor<64x1xf32> : i32 {
        scf.yield %state : tensor<64x1xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.matmul: rhs must come straight from a tile.load that nothing else uses
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
    %made = arith.negf %k : tensor<64x64xf16>
    %s = "tile.matmul"(%k, %made) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.load: a 24x64 tile does not fit
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<24x64xf16>
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.kernel: needs {{[0-9]+}} bytes of shared memory; cuda:sm_90a has
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
    %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<2048x64xf16>
    %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<2048x64xf16>) -> tensor<64x2048xf32>
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
