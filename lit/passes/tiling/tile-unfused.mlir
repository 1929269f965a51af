// RUN: attncc opt %s --split-input-file --passes options-into-regions,narrow-types,tile-flash,clean-up | FileCheck %s

// A transposed right operand is loaded as it lies, and a transposed output is written in place.
// CHECK: "tile.matmul"{{.*}}transposed = true
// CHECK-NOT: tile.workspace
// CHECK: name = "matmul0"
// CHECK-NOT: tile.kernel
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %t = "attn.transpose"(%x) {shape = [3, 2]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  %y = "attn.matmul"(%x, %t) {shape = [2, 2]} : (tensor<2x3xf32>, tensor<3x2xf32>) -> tensor<2x2xf32>
  %z = "attn.transpose"(%y) {shape = [2, 2]} : (tensor<2x2xf32>) -> tensor<2x2xf32>
  "attn.output"(%z) {name = "z"} : (tensor<2x2xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A result that is no output lies in the workspace, with its rows padded to 16 bytes.
// CHECK-LABEL: // -----
// CHECK: %[[BYTES:.*]] = arith.constant 32 : i64
// CHECK: "tile.workspace"(%[[BYTES]])
// CHECK: name = "softmax0"
// CHECK: name = "pointwise1"
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %p = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %y = "attn.pointwise"(%p) ({
  ^bb0(%a: f64):
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf16>
  "attn.output"(%y) {name = "y"} : (tensor<2x3xf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A transpose of an input is copied only to be an output.
// CHECK-LABEL: // -----
// CHECK: name = "copy0"
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %t = "attn.transpose"(%x) {shape = [3, 2]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  "attn.output"(%t) {name = "t"} : (tensor<3x2xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Composite attention is three kernels.
// CHECK-LABEL: // -----
// CHECK: name = "scores0"
// CHECK: name = "softmax1"
// CHECK: name = "forward2"
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 1, 4, 8]} : () -> tensor<1x1x4x8xf32>
  %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {implementation = "composite", outputs = ["o"]}
      : (tensor<1x1x4x8xf32>, tensor<1x1x4x8xf32>, tensor<1x1x4x8xf32>) -> tensor<1x1x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x1x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()
