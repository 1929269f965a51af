// RUN: attncc opt %s --passes keep-precision --split-input-file | FileCheck %s

// What only flows into the score is left alone, and a test for NaN decides nothing.
// CHECK-LABEL: module @flows {
// CHECK-NOT: attn.exact
// CHECK-NOT: attn.wide
!x = tensor<1x2x64x8xf32>
module @flows {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %n = arith.sitofp %j : i64 to f64
      %l = math.log2 %n : f64
      %nan = arith.cmpf une, %l, %l : f64
      %r = arith.select %nan, %s, %l : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// An f64 that is rounded down is exact in f64. The sum after that is free.
// CHECK-LABEL: module @decides_as_f64 {
// CHECK: math.log2 {{.*}} {attn.exact = true, attn.wide = true}
// CHECK: arith.addf %{{[a-z0-9]+}}, %{{[0-9]+}} : f64
!x = tensor<1x2x64x8xf32>
module @decides_as_f64 {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %n = arith.sitofp %j : i64 to f64
      %l = math.log2 %n : f64
      %f = math.floor %l : f64
      %r = arith.addf %s, %f : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// An f32 quotient needs no f64. A function takes it, and then need not be exact.
// CHECK-LABEL: module @decides_as_f32 {
// CHECK: arith.divf {{.*}} {attn.exact = true} :
// CHECK: math.log {{.*}} {attn.wide = true} :
!x = tensor<1x2x64x8xf32>
module @decides_as_f32 {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %n = arith.sitofp %j : i64 to f64
      %n32 = arith.truncf %n : f64 to f32
      %a = arith.extf %n32 : f32 to f64
      %c = arith.constant 3.0 : f64
      %d = arith.divf %a, %c : f64
      %d32 = arith.truncf %d : f64 to f32
      %e = arith.extf %d32 : f32 to f64
      %l = math.log %e : f64
      %l32 = arith.truncf %l : f64 to f32
      %m = arith.extf %l32 : f32 to f64
      %r = math.floor %m : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// What is made from the score is never wide.
// CHECK-LABEL: module @score_decides {
// CHECK: math.tanh {{.*}} {attn.exact = true} :
!x = tensor<1x2x64x8xf32>
module @score_decides {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %t = math.tanh %s : f64
      %r = math.roundeven %t : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// f64 data is wide until it meets the score.
// CHECK-LABEL: module @f64_data {
// CHECK: arith.subf {{.*}} {attn.wide = true} :
// CHECK-NEXT: arith.addf %{{[a-z0-9]+}}, %{{[0-9]+}} : f64
!x = tensor<1x2x64x8xf32>
module @f64_data {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %t = "attn.tensor"() {name = "t", shape = [64]} : () -> tensor<64xf64>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %ti = "attn.read"(%t, %i) : (tensor<64xf64>, i64) -> f64
      %tj = "attn.read"(%t, %j) : (tensor<64xf64>, i64) -> f64
      %d = arith.subf %ti, %tj : f64
      %r = arith.addf %s, %d : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A last product with an integer is as good in f32.
// CHECK-LABEL: module @f64_slope {
// CHECK-NOT: attn.wide
!x = tensor<1x2x64x8xf32>
module @f64_slope {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %t = "attn.tensor"() {name = "t", shape = [64]} : () -> tensor<64xf64>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %slope = "attn.read"(%t, %h) : (tensor<64xf64>, i64) -> f64
      %n = arith.sitofp %j : i64 to f64
      %d = arith.mulf %slope, %n : f64
      %r = arith.addf %s, %d : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}
