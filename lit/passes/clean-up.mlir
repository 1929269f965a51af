// RUN: attncc opt %s --passes clean-up --split-input-file | FileCheck %s

// CHECK-LABEL: module @unused {
// CHECK: func.func
// CHECK-NEXT: return
module @unused {
  func.func @f(%x: i32) {
    %a = arith.addi %x, %x : i32
    %b = arith.muli %a, %a : i32
    return
  }
}

// -----

// CHECK-LABEL: module @unused_loop {
// CHECK: func.func
// CHECK-NEXT: return
module @unused_loop {
  func.func @f(%n: i32) {
    scf.for %step = %n to %n step %n : i32 {
      %a = arith.addi %step, %n : i32
    }
    return
  }
}

// -----

// CHECK-LABEL: module @common_subexpressions {
// CHECK: %[[SUM:[a-z0-9_-]+]] = arith.addi
// CHECK-NEXT: return %[[SUM]], %[[SUM]]
module @common_subexpressions {
  func.func @f(%x: i32) -> (i32, i32) {
    %a = arith.addi %x, %x : i32
    %b = arith.addi %x, %x : i32
    return %a, %b : i32, i32
  }
}

// -----

// CHECK-LABEL: module @signed_zeros {
// CHECK: %[[PLUS:[a-z0-9_-]+]] = arith.constant 0.0
// CHECK: %[[MINUS:[a-z0-9_-]+]] = arith.constant -0.0
// CHECK: return %[[PLUS]], %[[MINUS]]
module @signed_zeros {
  func.func @f() -> (f32, f32) {
    %a = arith.constant 0.0 : f32
    %b = arith.constant -0.0 : f32
    return %a, %b : f32, f32
  }
}

// -----

// Neither can see the other.
// CHECK-LABEL: module @same_op_in_two_branches {
// CHECK-COUNT-2: math.exp
module @same_op_in_two_branches {
  func.func @f(%c: i1, %x: f32) -> f32 {
    %r = scf.if %c -> f32 {
      %a = math.exp %x : f32
      scf.yield %a : f32
    } else {
      %b = math.exp %x : f32
      scf.yield %b : f32
    }
    return %r : f32
  }
}

// -----

// CHECK-LABEL: module @rows {
// CHECK: math.exp
// CHECK: scf.for
module @rows {
  func.func @f(%n: i32, %x: tensor<8x1xf32>) -> tensor<8x1xf32> {
    %r = scf.for %step = %n to %n step %n iter_args(%sum = %x) -> tensor<8x1xf32> : i32 {
      %e = math.exp %x : tensor<8x1xf32>
      %next = arith.addf %sum, %e : tensor<8x1xf32>
      scf.yield %next : tensor<8x1xf32>
    }
    return %r : tensor<8x1xf32>
  }
}

// -----

// It would hold its registers for the whole loop.
// CHECK-LABEL: module @whole_tile {
// CHECK: scf.for
// CHECK: math.exp
module @whole_tile {
  func.func @f(%n: i32, %x: tensor<8x8xf32>) -> tensor<8x8xf32> {
    %r = scf.for %step = %n to %n step %n iter_args(%sum = %x) -> tensor<8x8xf32> : i32 {
      %e = math.exp %x : tensor<8x8xf32>
      %next = arith.addf %sum, %e : tensor<8x8xf32>
      scf.yield %next : tensor<8x8xf32>
    }
    return %r : tensor<8x8xf32>
  }
}

// -----

// CHECK-LABEL: module @varying {
// CHECK: scf.for
// CHECK: arith.muli
module @varying {
  func.func @f(%n: i32, %x: i32) -> i32 {
    %r = scf.for %step = %n to %n step %n iter_args(%sum = %x) -> i32 : i32 {
      %e = arith.muli %step, %x : i32
      %next = arith.addi %sum, %e : i32
      scf.yield %next : i32
    }
    return %r : i32
  }
}

// -----

// CHECK-LABEL: module @read {
// CHECK: "tile.gather"
// CHECK: scf.for
module @read {
  func.func @f(%n: i32, %x: i32) -> i32 {
    %at = arith.constant 0 : i64
    %t = "tile.tensor"(%at, %n, %at) {name = "t"} : (i64, i32, i64) -> memref<?xi32>
    %r = scf.for %step = %n to %n step %n iter_args(%sum = %x) -> i32 : i32 {
      %e = "tile.gather"(%t, %n) : (memref<?xi32>, i32) -> i32
      %next = arith.addi %sum, %e : i32
      scf.yield %next : i32
    }
    return %r : i32
  }
}

// -----

// Each read must see the write before it.
// CHECK-LABEL: module @read_of_what_is_written {
// CHECK: scf.for
// CHECK: "tile.gather"
// CHECK: "tile.store_scalar"
// CHECK: "tile.gather"
module @read_of_what_is_written {
  func.func @f(%n: i32, %x: i32) -> i32 {
    %at = arith.constant 0 : i64
    %t = "tile.tensor"(%at, %n, %at) {name = "t", written = true} : (i64, i32, i64) -> memref<?xi32>
    %r = scf.for %step = %n to %n step %n iter_args(%sum = %x) -> i32 : i32 {
      %e = "tile.gather"(%t, %n) : (memref<?xi32>, i32) -> i32
      %next = arith.addi %sum, %e : i32
      "tile.store_scalar"(%next, %t, %n) : (i32, memref<?xi32>, i32) -> ()
      %again = "tile.gather"(%t, %n) : (memref<?xi32>, i32) -> i32
      scf.yield %again : i32
    }
    return %r : i32
  }
}

// -----

// One tensor as both k and v needs two tiles, each with its own lifetime.
// CHECK-LABEL: module @matmul_rhs_loads {
// CHECK-COUNT-2: "tile.load"
module @matmul_rhs_loads {
  func.func @f(%n: i32, %at: i64, %q: tensor<8x8xf32>) -> tensor<8x8xf32> {
    %t = "tile.tensor"(%at, %n, %n, %at, %at) {name = "t"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
    %k = "tile.load"(%t, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %v = "tile.load"(%t, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %s = "tile.matmul"(%q, %k) {transposed = true} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %o = "tile.matmul"(%s, %v) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    return %o : tensor<8x8xf32>
  }
}
