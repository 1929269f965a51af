// RUN: not attncc opt %s --passes share-kernels --split-input-file | FileCheck %s

// Duplicates become one kernel, whose workspace offsets are parameters. Each call computes its own.
// CHECK: %[[PLACE:.*]] = "launch.argument"() {kind = "parameter", name = "0"}
// CHECK: "tile.tensor"(%[[PLACE]]) {written = true}
// CHECK: name = "copy0"
// CHECK: %[[FIRST:.*]] = arith.constant 0 : i64
// CHECK-NEXT: "launch.parameters"(%[[FIRST]])
// CHECK-NEXT: {kernel = "copy0", replaced = ["x"], tensors = ["x"]}
// CHECK-NOT: tile.kernel
// CHECK: %[[SECOND:.*]] = arith.constant 16 : i64
// CHECK-NEXT: "launch.parameters"(%[[SECOND]])
// CHECK-NEXT: {kernel = "copy0", replaced = ["x"], tensors = ["y"]}
"tile.kernel"() ({
  %place = arith.constant 0 : i64
  %offset = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %from = "tile.tensor"(%offset) {name = "x"} : (i64) -> memref<f32>
  %to = "tile.tensor"(%place) {written = true} : (i64) -> memref<f32>
  %value = "tile.gather"(%from) : (memref<f32>) -> f32
  "tile.store_scalar"(%value, %to) : (f32, memref<f32>) -> ()
}) {name = "copy0"} : () -> ()
"tile.kernel"() ({
  %offset = "tile.argument"() {kind = "offset", name = "y"} : () -> i64
  %from = "tile.tensor"(%offset) {name = "y"} : (i64) -> memref<f32>
  %place = arith.constant 16 : i64
  %to = "tile.tensor"(%place) {written = true} : (i64) -> memref<f32>
  %value = "tile.gather"(%from) : (memref<f32>) -> f32
  "tile.store_scalar"(%value, %to) : (f32, memref<f32>) -> ()
}) {name = "copy1"} : () -> ()

// -----

// Kernels that differ in anything else are left alone.
// CHECK-NOT: launch.
// CHECK: name = "fill0"
// CHECK-NOT: launch.
// CHECK: name = "fill1"
// CHECK-NOT: launch.
// CHECK: -----
"tile.kernel"() ({
  %place = arith.constant 0 : i64
  %to = "tile.tensor"(%place) {written = true} : (i64) -> memref<f32>
  %value = arith.constant 0.0 : f32
  "tile.store_scalar"(%value, %to) : (f32, memref<f32>) -> ()
}) {name = "fill0"} : () -> ()
"tile.kernel"() ({
  %place = arith.constant 0 : i64
  %to = "tile.tensor"(%place) {written = true} : (i64) -> memref<f32>
  %value = arith.constant -0.0 : f32
  "tile.store_scalar"(%value, %to) : (f32, memref<f32>) -> ()
}) {name = "fill1"} : () -> ()

// -----

// CHECK: Error: {{.*}} needs one of tensors for each of replaced
"launch.call"() ({
  "launch.parameters"() : () -> ()
}) {kernel = "k", replaced = ["x"]} : () -> ()

// -----

// CHECK: Error: {{.*}} must end in launch.parameters
"launch.call"() ({
  %place = arith.constant 0 : i64
}) {kernel = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} takes only i64
"launch.call"() ({
  %place = arith.constant 0 : i32
  "launch.parameters"(%place) : (i32) -> ()
}) {kernel = "k"} : () -> ()
