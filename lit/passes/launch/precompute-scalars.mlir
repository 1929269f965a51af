// RUN: attncc opt %s --passes precompute-scalars --target cuda:sm_90a --split-input-file | FileCheck %s
// RUN: attncc opt %s --passes precompute-scalars,build-launch --target cuda:sm_90a --split-input-file | FileCheck %s --check-prefix LAUNCH
// RUN: attncc opt %s --passes precompute-scalars --target cuda:sm_80 --split-input-file | FileCheck %s --check-prefix AMPERE

// AMPERE-NOT: launch.precomputed

// The count of tiles is used in the loop. The square is needed only before it.
// CHECK: %[[TILES:.*]] = arith.divui
// CHECK-NEXT: %[[GIVEN:.*]] = "launch.precomputed"(%[[TILES]])
// CHECK-NOT: launch.precomputed
// CHECK: scf.for
// CHECK-NEXT: arith.remui %{{.*}}, %[[GIVEN]]
// LAUNCH: #hal.pipeline.layout<constants = 2,
// LAUNCH: func.func @attncc_kernel_0
// LAUNCH-NOT: arith.divui
// LAUNCH: util.func
"tile.kernel"() ({
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %size = arith.constant 128 : i32
  %none = arith.constant 0 : i64
  %first = arith.constant 0 : index
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %tiles = arith.divui %n, %size : i32
  %square = arith.muli %n, %n : i32
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  memref.store %square, %x[%first] : memref<?xi32, #hal.descriptor_type<storage_buffer>>
  scf.for %program = %zero to %size step %one : i32 {
    %tile = arith.remui %program, %tiles : i32
    memref.store %tile, %x[%first] : memref<?xi32, #hal.descriptor_type<storage_buffer>>
  }
}) {name = "k", tiling = {block_m = 128, block_n = 64, dkdv = true}} : () -> ()

// -----

// Only a dKdV kernel is short of uniform registers.
// CHECK-NOT: launch.precomputed
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  %first = arith.constant 0 : index
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %square = arith.muli %n, %n : i32
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  scf.for %program = %one to %n step %one : i32 {
    memref.store %square, %x[%first] : memref<?xi32, #hal.descriptor_type<storage_buffer>>
  }
}) {name = "k", tiling = {block_m = 128, block_n = 64}} : () -> ()
