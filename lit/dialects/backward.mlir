// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK-LABEL: module @some_gradients {
// CHECK: "attn.sdpa_backward"
// CHECK: outputs = ["dq", "dv"]
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @some_gradients {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq, %dv = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq", "dv"]}
        : (!x, !x, !x, !x, !x, !lse) -> (!x, !x)
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
    "attn.output"(%dv) {name = "dv"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.sdpa_backward: needs the input o
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @no_o {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.sdpa_backward"(%x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.sdpa_backward: lse has type f16; it must be f32
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf16>
module @narrow_lse {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.sdpa_backward: has the output 'dbias'; it gives dq, dk, dv
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @no_bias {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dbias = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dbias"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dbias) {name = "dbias"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.sdpa_backward: its inputs capture0, capture1, ... must be the float tensors of score_mod
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @unread_capture {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %t = "attn.tensor"() {name = "t", shape = [128]} : () -> tensor<128xf64>
    %dq = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse, %t) ({}, {}) {inputs = ["d_o", "o", "lse", "capture0"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse, tensor<128xf64>) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.scatter: needs a tile.tensor that is marked as written
func.func @f(%at: i64, %n: i32, %terms: tensor<8x8xi64>, %i: tensor<8x1xi32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xi64>
  "tile.scatter"(%terms, %x, %i, %i) {kind = "sum"} : (tensor<8x8xi64>, memref<?x?xi64>, tensor<8x1xi32>, tensor<8x1xi32>) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.scatter: takes the "sum" of i64 or f32, the "max" of i32, or the "exact_sum" of f32 into i64
func.func @f(%at: i64, %n: i32, %terms: tensor<8x8xf16>, %i: tensor<8x1xi32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.scatter"(%terms, %x, %i, %i) {kind = "sum"} : (tensor<8x8xf16>, memref<?x?xf16>, tensor<8x1xi32>, tensor<8x1xi32>) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.scatter: needs 2 indices of i32
func.func @f(%at: i64, %n: i32, %terms: tensor<8x8xi64>, %i: tensor<8x1xi32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xi64>
  "tile.scatter"(%terms, %x, %i) {kind = "sum"} : (tensor<8x8xi64>, memref<?x?xi64>, tensor<8x1xi32>) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.scatter: its indices must broadcast to the tile
func.func @f(%at: i64, %n: i32, %terms: tensor<4x8xi64>, %i: tensor<8x1xi32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xi64>
  "tile.scatter"(%terms, %x, %i, %i) {kind = "sum"} : (tensor<4x8xi64>, memref<?x?xi64>, tensor<8x1xi32>, tensor<8x1xi32>) -> ()
  return
}

// -----

// A gradient that will be summed further may be f32.
// CHECK-LABEL: module @unrounded
// CHECK: attn.sdpa_backward
// CHECK: -> tensor<1x1x128x32xf32>
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
!wide = tensor<1x1x128x32xf32>
module @unrounded {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !wide
    "attn.output"(%dq) {name = "dq"} : (!wide) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
