// RUN: attncc opt %s --passes assign-layouts --target cuda:sm_90a --split-input-file | FileCheck %s

// A narrow cache's tile has room for its bytes as they arrive. Q's has none.
// CHECK-LABEL: module @widened {
// CHECK: "sched.copy_to_shared"({{.*}}) -> tensor<64x64xf16, "[[PLAIN:shared[0-9]+]]">
// CHECK: %[[K:[0-9]+]] = "sched.copy_to_shared"({{.*}}xf8E4M3FN>, i32, i32) -> tensor<64x64xf16, "[[WIDENED:shared[0-9]+]]">
// CHECK-NEXT: "tile.matmul"(%{{[0-9]+}}, %[[K]])
// CHECK: [[WIDENED]] = {padding = 0 : i64, row_bytes = 128 : i64, space = "shared", swizzled = true, widened = true}
// CHECK-SAME: [[PLAIN]] = {padding = 0 : i64, row_bytes = 128 : i64, space = "shared", swizzled = true}
module @widened {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %cache = "tile.tensor"(%at, %n, %n, %at, %at) {name = "cache", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x?xf8E4M3FN>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %bytes = "tile.load"(%cache, %j, %n) {axes = [0, 1]} : (memref<?x?xf8E4M3FN>, i32, i32) -> tensor<64x64xf8E4M3FN>
        %k = arith.extf %bytes : tensor<64x64xf8E4M3FN> to tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, widens_in_shared = true}} : () -> ()
}

// -----

// An unaligned cache is copied through registers, and converted there.
// CHECK-LABEL: module @unaligned {
// CHECK: "sched.copy_to_shared"({{.*}}xf8E4M3FN>, i32, i32) -> tensor<64x64xf16,
// CHECK-NOT: widened
module @unaligned {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %cache = "tile.tensor"(%at, %n, %n, %at, %at) {name = "cache"} : (i64, i32, i32, i64, i64) -> memref<?x?xf8E4M3FN>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %bytes = "tile.load"(%cache, %j, %n) {axes = [0, 1]} : (memref<?x?xf8E4M3FN>, i32, i32) -> tensor<64x64xf8E4M3FN>
        %k = arith.extf %bytes : tensor<64x64xf8E4M3FN> to tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, widens_in_shared = true}} : () -> ()
}

// -----

// So is any cache, unless the tiling asks.
// CHECK-LABEL: module @not_asked {
// CHECK: "sched.copy_to_shared"({{.*}}xf8E4M3FN>, i32, i32) -> tensor<64x64xf16,
// CHECK-NOT: widened
module @not_asked {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %cache = "tile.tensor"(%at, %n, %n, %at, %at) {name = "cache", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x?xf8E4M3FN>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %bytes = "tile.load"(%cache, %j, %n) {axes = [0, 1]} : (memref<?x?xf8E4M3FN>, i32, i32) -> tensor<64x64xf8E4M3FN>
        %k = arith.extf %bytes : tensor<64x64xf8E4M3FN> to tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, widens_in_shared = false}} : () -> ()
}
