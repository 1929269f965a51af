// RUN: attncc opt %s --passes pipeline-matmuls --target cuda:sm_90a --split-input-file | FileCheck %s

// The exponential runs under the last step's second product, whose operand is replaced only after it.
// CHECK-LABEL: module @overlap {
// CHECK: scf.for
// CHECK: %[[FIRST:[a-z0-9_-]+]] = "sched.start_matmul"({{.*}}) {transposed = true}
// CHECK: %[[SECOND:[a-z0-9_-]+]] = "sched.start_matmul"
// CHECK-NEXT: %[[S:[a-z0-9_-]+]] = "sched.wait_matmul"(%[[FIRST]]) {pending = 1
// CHECK: %[[E:[a-z0-9_-]+]] = math.exp2 %[[S]]
// CHECK: "sched.wait_matmul"(%[[SECOND]]) {pending = 0
// CHECK: arith.truncf %[[E]]
module @overlap {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %ks = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    %vs = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 16384} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %o) -> tensor<64x64xf32, "registers"> : i32 {
        "sched.fill"(%ks, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%ks) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        "sched.release"(%ks) : (memref<2x64x64xf16>) -> ()
        %e = math.exp2 %s : tensor<64x64xf32, "registers">
        %p = arith.truncf %e : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        "sched.fill"(%vs, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %v = "sched.acquire"(%vs) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %sum = "tile.matmul"(%p, %v, %state) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%vs) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum : tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// Nothing may move the wait above the exponential.
// CHECK-LABEL: module @late_pv_wait {
// CHECK: scf.for
// CHECK: math.exp2
// CHECK-NEXT: "sched.scheduling_barrier"
// CHECK-NEXT: "sched.wait_matmul"({{.*}}) {pending = 0
module @late_pv_wait {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %ks = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    %vs = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 16384} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %o) -> tensor<64x64xf32, "registers"> : i32 {
        "sched.fill"(%ks, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%ks) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        "sched.release"(%ks) : (memref<2x64x64xf16>) -> ()
        %e = math.exp2 %s : tensor<64x64xf32, "registers">
        %p = arith.truncf %e : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        "sched.fill"(%vs, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %v = "sched.acquire"(%vs) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %sum = "tile.matmul"(%p, %v, %state) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%vs) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum : tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false, late_pv_wait = true}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// An operand that one branch makes and another hands on is made after the wait, too.
// CHECK-LABEL: module @made_in_branches {
// CHECK: scf.for
// CHECK: math.exp2
// CHECK-NEXT: "sched.wait_matmul"({{.*}}) {pending = 0
// CHECK: scf.if
// CHECK-NEXT: arith.truncf
module @made_in_branches {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %ks = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    %vs = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 16384} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %flag = arith.cmpi slt, %program, %n : i32
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %o) -> tensor<64x64xf32, "registers"> : i32 {
        "sched.fill"(%ks, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%ks) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        "sched.release"(%ks) : (memref<2x64x64xf16>) -> ()
        %e = math.exp2 %s : tensor<64x64xf32, "registers">
        %tried = scf.if %flag -> tensor<64x64xf16, "registers"> {
          %narrow = arith.truncf %e : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
          scf.yield %narrow : tensor<64x64xf16, "registers">
        } else {
          scf.yield %q : tensor<64x64xf16, "registers">
        }
        %p = scf.if %flag -> tensor<64x64xf16, "registers"> {
          scf.yield %q : tensor<64x64xf16, "registers">
        } else {
          scf.yield %tried : tensor<64x64xf16, "registers">
        }
        "sched.fill"(%vs, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %v = "sched.acquire"(%vs) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %sum = "tile.matmul"(%p, %v, %state) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%vs) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum : tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// v is fetched for the step before, and once more after the loop, all only if the loop runs.
// CHECK-LABEL: module @late_pipeline {
// CHECK: "sched.pipeline"
// CHECK: %[[VS:[a-z0-9_-]+]] = "sched.pipeline"
// CHECK: scf.if
// CHECK-NOT: "sched.fill"(%[[VS]]
// CHECK: scf.for %[[J:[a-z0-9_-]+]] = {{.*}} iter_args(%{{arg[0-9]+}} = %{{[0-9]+}}, %[[BEFORE:[a-z0-9_-]+]] =
// CHECK: "sched.fill"(%[[VS]], %[[BEFORE]],
// CHECK: scf.yield %{{[0-9]+}}, %[[J]],
// CHECK: "sched.fill"(%[[VS]],
// CHECK: } else {
module @late_pipeline {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %ks = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    %vs = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 16384} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %o) -> tensor<64x64xf32, "registers"> : i32 {
        "sched.fill"(%ks, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%ks) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        "sched.release"(%ks) : (memref<2x64x64xf16>) -> ()
        %e = math.exp2 %s : tensor<64x64xf32, "registers">
        %p = arith.truncf %e : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        "sched.fill"(%vs, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %v = "sched.acquire"(%vs) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %sum = "tile.matmul"(%p, %v, %state) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%vs) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum : tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// The second product cannot run late if the work before it needs its last result.
// CHECK-LABEL: module @weights_from_the_sum {
// CHECK-NOT: scf.if
// CHECK: scf.for
// CHECK-COUNT-2: "sched.start_matmul"
// CHECK-NOT: "sched.start_matmul"
// CHECK: layouts
module @weights_from_the_sum {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %ks = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 0} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    %vs = "sched.pipeline"(%x) {axes = [0, 1], layout = "shared", offset = 16384} : (memref<?x?xf16>) -> memref<2x64x64xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %o_0 = arith.constant 0.0 : f32
      %o = "tile.broadcast"(%o_0) : (f32) -> tensor<64x64xf32, "registers">
      %final = scf.for %j = %program to %n step %n iter_args(%state = %o) -> tensor<64x64xf32, "registers"> : i32 {
        "sched.fill"(%ks, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %k = "sched.acquire"(%ks) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
        "sched.release"(%ks) : (memref<2x64x64xf16>) -> ()
        %e = math.exp2 %state : tensor<64x64xf32, "registers">
        %p = arith.truncf %e : tensor<64x64xf32, "registers"> to tensor<64x64xf16, "registers">
        "sched.fill"(%vs, %j, %n) : (memref<2x64x64xf16>, i32, i32) -> ()
        %v = "sched.acquire"(%vs) : (memref<2x64x64xf16>) -> tensor<64x64xf16, "shared">
        %sum = "tile.matmul"(%p, %v, %state) : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">, tensor<64x64xf32, "registers">) -> tensor<64x64xf32, "registers">
        "sched.release"(%vs) : (memref<2x64x64xf16>) -> ()
        scf.yield %sum : tensor<64x64xf32, "registers">
      }
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @lone_matmul {
// CHECK: %[[STARTED:[a-z0-9_-]+]] = "sched.start_matmul"
// CHECK-NEXT: "sched.wait_matmul"(%[[STARTED]]) {pending = 0
module @lone_matmul {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
      %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "warp-specialised", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}

// -----

// CHECK-LABEL: module @other_schedule {
// CHECK: "tile.matmul"
module @other_schedule {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    "tile.grid"(%n) ({
    ^bb0(%program: i32):
      %q_0 = arith.constant 0.0 : f16
      %q = "tile.broadcast"(%q_0) : (f16) -> tensor<64x64xf16, "registers">
      %k = "sched.copy_to_shared"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16, "shared">
      %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16, "registers">, tensor<64x64xf16, "shared">) -> tensor<64x64xf32, "registers">
    }) : (i32) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}, schedule = "multistage", shared_limit = 65536,
      layouts = {registers = {space = "registers", rows = 16, columns = 8, lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps = 4},
                 shared = {space = "shared", row_bytes = 128, swizzled = true}}} : () -> ()
}
