// RUN: attncc opt %s --passes assign-layouts,allocate-pipelines,pipeline-copies,distribute --target cuda:sm_80 | FileCheck %s
// RUN: attncc opt %s --passes assign-layouts,allocate-pipelines,pipeline-copies,pipeline-matmuls,specialise-warps,distribute --target cuda:sm_90a | FileCheck %s --check-prefix PERSISTENT

// The queue's first word limits the count. Blocks start in order as the device has room, so they need no counter.
// CHECK: %[[N:[0-9]+]] = "tile.argument"() {kind = "dim"
// CHECK: %[[LISTED:[0-9]+]] = llvm.load {{.*}} -> i32
// CHECK-NEXT: %[[COUNT:[0-9]+]] = arith.minsi %[[N]], %[[LISTED]]
// CHECK: scf.while (%[[PROGRAM:arg[0-9]+]] =
// CHECK-NEXT: arith.cmpi slt, %[[PROGRAM]], %[[COUNT]]
// CHECK-NOT: llvm.atomicrmw
// CHECK: "launch.shape"

// A persistent block reads the queue after the previous kernel has ended. Its producer claims each program once it has
// started the last copy of the one before, and every warp takes that number from shared memory.
// PERSISTENT: griddepcontrol.wait
// PERSISTENT: llvm.load {{.*}} : !llvm.ptr<1> -> i32
// PERSISTENT: scf.while
// PERSISTENT-COUNT-2: cp.async.bulk.tensor
// PERSISTENT: llvm.atomicrmw add {{.*}} syncscope("device")
// PERSISTENT: %[[NEXT:[0-9]+]] = {{.*}}shfl.sync.idx
// PERSISTENT: scf.yield %[[NEXT]],
// PERSISTENT: scf.while
// PERSISTENT-NOT: llvm.atomicrmw
// PERSISTENT: %[[NEXT:[0-9]+]] = {{.*}}shfl.sync.idx
// PERSISTENT: scf.yield %[[NEXT]],
module {
  "tile.kernel"() ({
    %n = "tile.argument"() {kind = "dim", name = "n"} : () -> i32
    %at = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
    %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", alignment = 16, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
    %two = arith.constant 2 : i32
    %queue = "tile.tensor"(%at, %two, %at) {name = "queue", written = true} : (i64, i32, i64) -> memref<2xi32>
    "tile.grid"(%n, %queue) ({
    ^bb0(%program: i32):
      %q = "tile.load"(%x, %program, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
      scf.for %j = %program to %n step %n : i32 {
        %k = "tile.load"(%x, %j, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<64x64xf16>
        %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
      }
    }) : (i32, memref<2xi32>) -> ()
  }) {name = "k", tiling = {block_m = 64, block_n = 64, warps = 4, stages = 2, lhs_in_registers = false}} : () -> ()
}
