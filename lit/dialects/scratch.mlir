// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK-LABEL: @round_trip(
// CHECK: %[[B:.*]] = "scratch.buffer"() {row_major = true}
// CHECK: %[[T:.*]] = "scratch.read"(%[[B]])
// CHECK: "scratch.write"(%[[T]], %[[B]])
func.func @round_trip() {
  %b = "scratch.buffer"() {row_major = true} : () -> memref<8x8xf32>
  %t = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
  "scratch.write"(%t, %b) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  return
}

// -----

// CHECK: scratch.buffer: gives a 2-D memref of numbers, of static shape
func.func @dynamic() {
  %b = "scratch.buffer"() : () -> memref<?x?xf32>
  return
}

// -----

// CHECK: scratch.read: needs a scratch.buffer that holds tensor<8x1xf32>
func.func @other_shape() {
  %b = "scratch.buffer"() : () -> memref<8x8xf32>
  %t = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x1xf32>
  return
}

// -----

// CHECK: scratch.write: takes tiles, and then for each a scratch.buffer that holds it
func.func @no_buffer(%t: tensor<8x8xf32>) {
  "scratch.write"(%t) : (tensor<8x8xf32>) -> ()
  return
}

// -----

// CHECK: scratch.write: loops over tiles of one shape
func.func @two_shapes(%t: tensor<8x8xf32>, %u: tensor<8x1xf32>) {
  %b = "scratch.buffer"() : () -> memref<8x8xf32>
  %c = "scratch.buffer"() : () -> memref<8x1xf32>
  "scratch.write"(%t, %u, %b, %c) : (tensor<8x8xf32>, tensor<8x1xf32>, memref<8x8xf32>, memref<8x1xf32>) -> ()
  return
}

// -----

// CHECK: scratch.write: writes a matmul alone
func.func @matmul_in_company(%t: tensor<8x8xf32>) {
  %b = "scratch.buffer"() : () -> memref<8x8xf32>
  %c = "scratch.buffer"() : () -> memref<8x8xf32>
  %s = "tile.matmul"(%t, %t) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  "scratch.write"(%s, %t, %b, %c) : (tensor<8x8xf32>, tensor<8x8xf32>, memref<8x8xf32>, memref<8x8xf32>) -> ()
  return
}
