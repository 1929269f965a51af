// RUN: attncc opt %s --passes specialise-warps --target cuda:sm_90a | FileCheck %s

// The producer fills every tile, whatever rows are live.
// CHECK: "sched.warp_partitions"
// CHECK-NOT: "{{tile.live_rows|sched.has_rows}}"
// CHECK: "sched.fill"
// CHECK: "tile.grid"
// CHECK: %[[LIVE:[0-9]+]] = arith.subi
// CHECK-NEXT: %[[HAS_ROWS:[0-9]+]] = "sched.has_rows"(%[[LIVE]])
// CHECK-NEXT: scf.if %[[HAS_ROWS]]
// CHECK: "sched.start_matmul"

// An idle warpgroup takes the same steps. It frees each stage and passes each turn, and gives zeros.
// CHECK: } else {
// CHECK-NEXT: scf.for
// CHECK-NEXT: "sched.acquire"
// CHECK-NEXT: "sched.ping_pong_wait"
// CHECK-NEXT: "sched.ping_pong_arrive"
// CHECK-NEXT: "sched.release"
// CHECK-NEXT: }
// CHECK-NEXT: %[[ZERO:[a-z0-9_]+]] = arith.constant 0.0
// CHECK-NEXT: %[[ZEROS:[0-9]+]] = "tile.broadcast"(%[[ZERO]])
// CHECK-NEXT: scf.yield %[[ZEROS]]
// CHECK-NOT: "tile.live_rows"
module {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %one = arith.constant 1.0 : f16
      %q = "tile.broadcast"(%one) : (f16) -> tensor<128x64xf16, "registers">
      %start = arith.extf %q : tensor<128x64xf16, "registers"> to tensor<128x64xf32, "registers">
      %live = arith.subi %n, %program : i32
      "tile.live_rows"(%live) : (i32) -> ()
      %o = scf.for %j = %program to %n step %n iter_args(%sum = %start) -> (tensor<128x64xf32, "registers">) : i32 {
        "sched.fill"(%pipeline, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %a = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<128x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<128x64xf32, "registers">
        %b = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<128x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<128x64xf32, "registers">
        %first = "sched.wait_matmul"(%a) {pending = 1} : (tensor<128x64xf32, "registers">) -> tensor<128x64xf32, "registers">
        %second = "sched.wait_matmul"(%b) {pending = 0} : (tensor<128x64xf32, "registers">) -> tensor<128x64xf32, "registers">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
        scf.yield %second : tensor<128x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 128, block_n = 64, warps = 8, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 8},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}
