// RUN: not attncc opt %s --passes differentiate-scores,clean-up --split-input-file | FileCheck %s

// The seed passes through.
// CHECK-LABEL: module @identity {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64,
// CHECK-NEXT: "attn.yield"(%[[SEED]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @identity {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The slope comes from the tanh's result. It is finite, so no select guards it.
// CHECK-LABEL: module @soft_cap {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64,
// CHECK: %[[CAP:[a-z0-9_-]+]] = arith.constant 3.000000e+01
// CHECK: %[[TANH:[a-z0-9_-]+]] = math.tanh %[[S]]
// CHECK: %[[OUTER:[a-z0-9_-]+]] = arith.mulf %[[SEED]], %[[CAP]]
// CHECK: %[[MINUS:[a-z0-9_-]+]] = arith.negf %[[TANH]]
// CHECK: %[[SLOPE:[a-z0-9_-]+]] = math.fma %[[MINUS]], %[[TANH]],
// CHECK: %[[INNER:[a-z0-9_-]+]] = arith.mulf %[[OUTER]], %[[SLOPE]]
// CHECK-NEXT: "attn.yield"(%[[INNER]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @soft_cap {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %cap = arith.constant 30.0 : f64
      %t = math.tanh %s : f64
      %r = arith.mulf %t, %cap : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A hidden key's seed is 0, and stays 0 where the slope is infinite.
// CHECK-LABEL: module @unbounded_slope {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64,
// CHECK: %[[SLOPE:[a-z0-9_-]+]] = math.exp %[[S]]
// CHECK: %[[HIDDEN:[a-z0-9_-]+]] = arith.cmpf oeq, %[[SEED]], %[[ZERO:[a-z0-9_-]+]] :
// CHECK: %[[PRODUCT:[a-z0-9_-]+]] = arith.mulf %[[SEED]], %[[SLOPE]]
// CHECK: %[[SAFE:[a-z0-9_-]+]] = arith.select %[[HIDDEN]], %[[ZERO]], %[[PRODUCT]]
// CHECK-NEXT: "attn.yield"(%[[SAFE]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @unbounded_slope {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.exp %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A captured tensor's share goes to the element that was read.
// CHECK-LABEL: module @capture {
// CHECK: %[[T:[a-z0-9_-]+]] = "attn.tensor"() {name = "t"
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64, %{{.*}}: i64, %[[J:[a-z0-9_-]+]]: i64):
// CHECK: %[[HALF:[a-z0-9_-]+]] = arith.constant 5.000000e-01
// CHECK: %[[SHARE:[a-z0-9_-]+]] = arith.mulf %[[SEED]], %[[HALF]]
// CHECK: "attn.accumulate"(%[[SHARE]], %[[T]], %[[J]]) {output = "dcapture0"}
// CHECK-NEXT: "attn.yield"(%[[SEED]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @capture {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %t = "attn.tensor"() {name = "t", shape = [128]} : () -> tensor<128xf64>
    %dq, %dcapture0 = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse, %t) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %w = "attn.grad_read"(%t, %j) {output = "dcapture0"} : (tensor<128xf64>, i64) -> f64
      %half = arith.constant 0.5 : f64
      %r = math.fma %w, %half, %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse", "capture0"], outputs = ["dq", "dcapture0"]}
        : (!x, !x, !x, !x, !x, !lse, tensor<128xf64>) -> (!x, tensor<128xf64>)
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
    "attn.output"(%dcapture0) {name = "dcapture0"} : (tensor<128xf64>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A plain attn.read gets no gradient, so it may go through an op with no derivative.
// CHECK-LABEL: module @plain_read {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64,
// CHECK-NEXT: "attn.yield"(%[[SEED]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @plain_read {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %t = "attn.tensor"() {name = "t", shape = [128]} : () -> tensor<128xf64>
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %w = "attn.read"(%t, %j) : (tensor<128xf64>, i64) -> f64
      %rest = arith.remf %w, %w : f64
      %r = arith.addf %s, %rest : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @step {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %[[SEED:[a-z0-9_-]+]]: f64,
// CHECK-NEXT: %[[ZERO:[a-z0-9_-]+]] = arith.constant 0.000000e+00
// CHECK-NEXT: "attn.yield"(%[[ZERO]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @step {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.floor %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The gradient stops at a detach, and follows the slope that is added.
// CHECK-LABEL: module @own_slope {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[SEED:arg[0-9]+]]: f64
// CHECK: %[[SLOPE:[0-9]+]] = math.cos %[[S]]
// CHECK-NOT: math.tanh
// CHECK: arith.mulf %[[SEED]], %[[SLOPE]]
!x = tensor<1x2x64x8xf32>
module @own_slope {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 2, 64]} : () -> tensor<1x2x64xf32>
    %o = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %t = math.tanh %s : f64
      %cut = "attn.detach"(%t) : (f64) -> f64
      %slope = math.cos %s : f64
      %r = "attn.add_gradient"(%cut, %s, %slope) : (f64, f64, f64) -> f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, tensor<1x2x64xf32>) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A maximum says who gets the gradient at a tie.
// CHECK-LABEL: module @tie {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %{{arg[0-9]+}}: f64
// CHECK: %[[TIED:[0-9]+]] = arith.cmpf oeq, %[[S]]
// CHECK: %[[SHARE:[a-z0-9_]+]] = arith.constant 2.500000e-01
// CHECK: arith.select %[[TIED]], %[[SHARE]]
!x = tensor<1x2x64x8xf32>
module @tie {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 2, 64]} : () -> tensor<1x2x64xf32>
    %o = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 0.0 : f64
      %r = arith.maximumf %s, %c {attn.tie = 0.25} : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, tensor<1x2x64xf32>) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: score_mod uses this on a value that needs a gradient, and it has no derivative
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @no_derivative {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.atan %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: has narrow hooks; run differentiate-scores before narrow-types
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @narrowed {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A factor of the product that all heads share is left out of the gradient, and given as the slope.
// CHECK-LABEL: module @shared_factor {
// CHECK: %[[DERIVATIVE:[0-9]+]] = math.fma
// CHECK-NEXT: %[[GRADIENT:[0-9]+]] = arith.mulf %{{.*}}, %[[DERIVATIVE]]
// CHECK-NEXT: "attn.yield"(%[[GRADIENT]])
// CHECK: %[[SLOPE:[a-z0-9_]+]] = arith.constant 2.500000e-01
// CHECK-NEXT: "attn.yield"(%[[SLOPE]])
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @shared_factor {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %x, %x, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %scale = arith.constant 0.25 : f64
      %scaled = arith.mulf %s, %scale : f64
      %t = math.tanh %scaled : f64
      "attn.yield"(%t) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
