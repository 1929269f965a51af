// RUN: not attncc opt %s --passes specialise-warps --target cuda:sm_90a --split-input-file | FileCheck %s

// The producer keeps the fills and their backward slice; the consumers keep everything else.
// CHECK-LABEL: module @warp_partitions {
// CHECK: "sched.warp_partitions"
// CHECK-NEXT: "tile.grid"
// CHECK: scf.for %[[J:[a-z0-9_-]+]] =
// CHECK-NEXT: %[[ROW:[a-z0-9_-]+]] = arith.muli %[[J]],
// CHECK-NEXT: "sched.fill"(%{{[0-9]+}}, %[[ROW]],
// CHECK-NEXT: }
// CHECK: "tile.grid"
// CHECK-NOT: "sched.fill"
// CHECK: arith.xori
// CHECK-NEXT: "sched.acquire"
module @warp_partitions {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      scf.for %j = %program to %n step %n : i32 {
        %row = arith.muli %j, %n : i32
        %other = arith.xori %j, %n : i32
        "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// Of a loop's state, the producer carries only what it needs.
// CHECK-LABEL: module @state {
// CHECK: scf.for {{.*}} iter_args(%[[ROW:[a-z0-9_-]+]] = %{{[0-9]+}}) -> (i32)
// CHECK-NEXT: "sched.fill"(%{{[0-9]+}}, %[[ROW]],
// CHECK: scf.for {{.*}} -> (tensor<64x64xf32, "registers">, i32)
module @state {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final:2 = scf.for %j = %program to %n step %n iter_args(%sum = %o, %row = %n) -> (tensor<64x64xf32, "registers">, i32) : i32 {
        "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum, %j : tensor<64x64xf32, "registers">, i32
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @branch {
// CHECK: %[[WANTED:[a-z0-9_-]+]] = arith.cmpi ne
// CHECK-NEXT: scf.if %[[WANTED]]
// CHECK-NEXT: "sched.fill"
module @branch {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %wanted = arith.cmpi ne, %program, %n : i32
      scf.if %wanted {
        "sched.fill"(%pipeline, %n, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @two_warpgroups {
// CHECK: "sched.ping_pong_wait"
// CHECK-NEXT: "sched.start_matmul"
// CHECK-NEXT: "sched.start_matmul"
// CHECK-NEXT: "sched.ping_pong_arrive"
module @two_warpgroups {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<128x64xf16, "registers">
      scf.for %j = %program to %n step %n : i32 {
        "sched.fill"(%pipeline, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %a = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<128x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<128x64xf32, "registers">
        %b = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<128x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<128x64xf32, "registers">
        %first = "sched.wait_matmul"(%a) {pending = 1} : (tensor<128x64xf32, "registers">) -> tensor<128x64xf32, "registers">
        %second = "sched.wait_matmul"(%b) {pending = 0} : (tensor<128x64xf32, "registers">) -> tensor<128x64xf32, "registers">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 128, block_n = 64, warps = 8, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 8},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @one_warpgroup {
// CHECK-NOT: "sched.ping_pong_wait"
// CHECK: layouts
module @one_warpgroup {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      scf.for %j = %program to %n step %n : i32 {
        "sched.fill"(%pipeline, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %a = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        %b = "sched.start_matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        %first = "sched.wait_matmul"(%a) {pending = 1} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        %second = "sched.wait_matmul"(%b) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @other_schedule {
// CHECK-NOT: "sched.warp_partitions"
// CHECK: layouts
module @other_schedule {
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
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: a fill depends on this tile, which the producer cannot compute
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
  %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %m_0 = arith.constant 0.0 : f32
    %m = "tile.broadcast"(%m_0) : (f32) -> tensor<64x1xf32, "registers">
    %total = "tile.reduce_all"(%m) {kind = "max"} : (tensor<64x1xf32, "registers">) -> f32
    %row = arith.fptosi %total : f32 to i32
    "sched.fill"(%pipeline, %row, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
    %k = "sched.acquire"(%pipeline) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
    "sched.release"(%pipeline) : (memref<2x64x64xf16>) -> ()
  }) : (i32) -> ()
}) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
    layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
               shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
