// RUN: attncc opt %s --passes share-scores --target cuda:sm_90a --split-input-file | FileCheck %s

// The first part keeps QK, and sends P and the source of the broadcast. The second only does its own PV.
// CHECK-LABEL: module @shared {
// CHECK: scf.if
// CHECK: scf.for
// CHECK: "sched.start_matmul"{{.*}} {transposed = true}
// CHECK: %[[ALPHA:[0-9]+]] = "tile.reduce"
// CHECK: %[[P:[0-9]+]] = arith.truncf
// CHECK-NEXT: "sched.send"(%[[ALPHA]], %[[P]])
// CHECK: "sched.start_matmul"(%[[P]],
// CHECK: scf.yield
// CHECK: "sched.send"(%{{[0-9]+}}#0)
// CHECK: } else {
// CHECK-NEXT: scf.for {{.*}} -> (tensor<64x64xf32, "registers">)
// CHECK-NEXT: "sched.acquire"
// CHECK-NEXT: %[[GOT:[0-9]+]]:2 = "sched.receive"
// CHECK-NEXT: "tile.broadcast"(%[[GOT]]#0)
// CHECK-NOT: transposed
// CHECK: "sched.start_matmul"(%[[GOT]]#1,
// CHECK: "sched.release"
// CHECK: "sched.receive"() : () -> tensor<64x1xf32, "registers">
module @shared {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x128xf16>
    "sched.warp_partitions"() ({
      "sched.fill"(%pipeline, %n, %n) : (memref<2x64x128xf16>, i32, i32) -> ()
    }, {
      %part = "tile.part"() : () -> i32
      %first = arith.muli %part, %n : i32
      %zero = arith.constant 0.0 : f32
      %m0 = "tile.broadcast"(%zero) : (f32) -> tensor<64x1xf32, "registers">
      %o0 = "tile.broadcast"(%zero) : (f32) -> tensor<64x64xf32, "registers">
      %final:2 = scf.for %j = %n to %n step %n iter_args(%m = %m0, %o = %o0) -> (tensor<64x1xf32, "registers">, tensor<64x64xf32, "registers">) : i32 {
        %k = "sched.acquire"(%pipeline) : (memref<2x64x128xf16>) -> tensor<64x128xf16, "shared">
        %qk = "sched.start_matmul"(%k, %k) {transposed = true} : (tensor<64x128xf16, "shared">, tensor<64x128xf16, "shared">) -> tensor<64x64xf32, "registers">
        %s = "sched.wait_matmul"(%qk) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        %alpha = "tile.reduce"(%s) {kind = "max"} : (tensor<64x64xf32, "registers">) -> tensor<64x1xf32, "registers">
        %wide = "tile.broadcast"(%alpha) : (tensor<64x1xf32, "registers">) -> tensor<64x64xf32, "registers">
        %rescaled = arith.mulf %o, %wide : tensor<64x64xf32, "registers">
        %p = arith.truncf %s : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        %v = "tile.slice"(%k, %first) : (tensor<64x128xf16, "shared">, i32) -> tensor<64x64xf16, "shared">
        %pv = "sched.start_matmul"(%p, %v, %rescaled) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        %next = "sched.wait_matmul"(%pv) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%pipeline) : (memref<2x64x128xf16>) -> ()
        scf.yield %alpha, %next : tensor<64x1xf32, "registers">, tensor<64x64xf32, "registers">
      }
      %used = arith.negf %final#0 : tensor<64x1xf32, "registers">
    }) : () -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 8, column_parts = 2, share_scores = true}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// A loop that is the same in both parts is left alone.
// CHECK-LABEL: module @alike {
// CHECK-NOT: sched.send
module @alike {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %pipeline = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x128xf16>
    "sched.warp_partitions"() ({
      "sched.fill"(%pipeline, %n, %n) : (memref<2x64x128xf16>, i32, i32) -> ()
    }, {
      %part = "tile.part"() : () -> i32
      %first = arith.muli %n, %n : i32
      %zero = arith.constant 0.0 : f32
      %m0 = "tile.broadcast"(%zero) : (f32) -> tensor<64x1xf32, "registers">
      %o0 = "tile.broadcast"(%zero) : (f32) -> tensor<64x64xf32, "registers">
      %final:2 = scf.for %j = %n to %n step %n iter_args(%m = %m0, %o = %o0) -> (tensor<64x1xf32, "registers">, tensor<64x64xf32, "registers">) : i32 {
        %k = "sched.acquire"(%pipeline) : (memref<2x64x128xf16>) -> tensor<64x128xf16, "shared">
        %qk = "sched.start_matmul"(%k, %k) {transposed = true} : (tensor<64x128xf16, "shared">, tensor<64x128xf16, "shared">) -> tensor<64x64xf32, "registers">
        %s = "sched.wait_matmul"(%qk) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        %alpha = "tile.reduce"(%s) {kind = "max"} : (tensor<64x64xf32, "registers">) -> tensor<64x1xf32, "registers">
        %wide = "tile.broadcast"(%alpha) : (tensor<64x1xf32, "registers">) -> tensor<64x64xf32, "registers">
        %rescaled = arith.mulf %o, %wide : tensor<64x64xf32, "registers">
        %p = arith.truncf %s : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        %v = "tile.slice"(%k, %first) : (tensor<64x128xf16, "shared">, i32) -> tensor<64x64xf16, "shared">
        %pv = "sched.start_matmul"(%p, %v, %rescaled) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        %next = "sched.wait_matmul"(%pv) {pending = 0} : (tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%pipeline) : (memref<2x64x128xf16>) -> ()
        scf.yield %alpha, %next : tensor<64x1xf32, "registers">, tensor<64x64xf32, "registers">
      }
      %used = arith.negf %final#0 : tensor<64x1xf32, "registers">
    }) : () -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 8, column_parts = 2, share_scores = true}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}
