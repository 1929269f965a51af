// RUN: attncc opt %s --passes simplify-scores --split-input-file | FileCheck %s

// Factors are multiplied together, and leave the score.
// CHECK-LABEL: module @last_factor {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: "attn.yield"(%[[S]])
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64):
// CHECK-NEXT: %[[FACTOR:[a-z0-9_-]+]] = arith.constant 1.500000e+00
// CHECK-NEXT: "attn.yield"(%[[FACTOR]])
module @last_factor {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %a = arith.constant 6.0 : f64
      %c = arith.constant 4.0 : f64
      %up = arith.mulf %a, %s : f64
      %down = arith.divf %up, %c : f64
      "attn.yield"(%down) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @factor_of_a_head {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: "attn.yield"(%[[S]])
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %[[HEAD:arg[0-9]+]]: i64):
// CHECK-NEXT: %[[FACTOR:[a-z0-9_-]+]] = arith.sitofp %[[HEAD]]
// CHECK-NEXT: "attn.yield"(%[[FACTOR]])
module @factor_of_a_head {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %gain = arith.sitofp %h : i64 to f64
      %r = arith.mulf %s, %gain : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @fused {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[SUM:[a-z0-9_-]+]] = math.fma %[[S]], %cst{{[_0-9]*}}, %{{[0-9]+}}
// CHECK-NEXT: "attn.yield"(%[[SUM]])
// CHECK-NOT: ^bb0
module @fused {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3.0 : f64
      %key = arith.sitofp %j : i64 to f64
      %scaled = arith.mulf %s, %c : f64
      %r = arith.addf %key, %scaled : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @fused_difference {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[NEGATED:[a-z0-9_-]+]] = arith.negf
// CHECK-NEXT: %[[SUM:[a-z0-9_-]+]] = math.fma %[[S]], %cst{{[_0-9]*}}, %[[NEGATED]]
// CHECK-NEXT: "attn.yield"(%[[SUM]])
module @fused_difference {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3.0 : f64
      %key = arith.sitofp %j : i64 to f64
      %scaled = arith.mulf %s, %c : f64
      %r = arith.subf %scaled, %key : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A product that has a second use is computed anyway, and both uses see one rounding.
// CHECK-LABEL: module @shared_product {
// CHECK-NOT: math.fma
// CHECK: io_dtype
module @shared_product {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3.0 : f64
      %key = arith.sitofp %j : i64 to f64
      %scaled = arith.mulf %s, %c : f64
      %sum = arith.addf %scaled, %key : f64
      %r = arith.maximumf %sum, %scaled : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A factor that changes along the row stays.
// CHECK-LABEL: module @factor_of_a_key {
// CHECK-NOT: ^bb0(%arg0: i64
// CHECK: io_dtype
module @factor_of_a_key {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %key = arith.sitofp %j : i64 to f64
      %r = arith.mulf %s, %key : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A quotient of indices may be floored, so it does not become a product.
// CHECK-LABEL: module @exact_division {
// CHECK-NOT: arith.mulf
// CHECK: io_dtype
module @exact_division {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3.0 : f64
      %key = arith.sitofp %j : i64 to f64
      %third = arith.divf %key, %c : f64
      %r = arith.addf %s, %third : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @score_as_divisor {
// CHECK-NOT: ^bb0(%arg0: i64
// CHECK: io_dtype
module @score_as_divisor {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3.0 : f64
      %r = arith.divf %c, %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// An exact quotient does not become a product.
// CHECK-LABEL: module @exact {
// CHECK: arith.divf {{.*}} {attn.exact = true}
!x = tensor<1x2x64x8xf32>
module @exact {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 49.0 : f64
      %d = arith.divf %s, %c {attn.exact = true} : f64
      %r = math.floor %d : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A forward has no use for a gradient's rule.
// CHECK-LABEL: module @gradient_rule {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64
// CHECK: "attn.yield"(%[[S]])
!x = tensor<1x2x64x8xf32>
module @gradient_rule {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = "attn.detach"(%s) : (f64) -> f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A backward scales dK after the GQA sum. It folds a factor of the KV head, and leaves one of the query head.
// CHECK-LABEL: module @factor_of_a_group {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %{{arg[0-9]+}}: i64, %[[H:arg[0-9]+]]: i64,
// CHECK: arith.mulf
// CHECK: %[[OWN:[0-9]+]] = arith.sitofp %[[H]]
// CHECK: %[[SCORE:[0-9]+]] = arith.mulf %[[S]], %[[OWN]]
// CHECK: "attn.yield"(%[[SCORE]])
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %[[H:arg[0-9]+]]: i64):
// CHECK-NEXT: %[[HK:[0-9]+]] = "attn.kv_head"(%[[H]])
// CHECK-NEXT: %[[FACTOR:[0-9]+]] = arith.sitofp %[[HK]]
// CHECK-NEXT: "attn.yield"(%[[FACTOR]])
!x = tensor<1x4x64x8xf16>
!kv = tensor<1x2x64x8xf16>
!lse = tensor<1x4x64xf32>
module @factor_of_a_group {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 4, 64, 8]} : () -> !x
    %kv = "attn.tensor"() {name = "kv", shape = [1, 2, 64, 8]} : () -> !kv
    %lse = "attn.tensor"() {name = "lse", shape = [1, 4, 64]} : () -> !lse
    %dq = "attn.flash_backward"(%x, %kv, %kv, %x, %x, %lse) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %own = arith.sitofp %h : i64 to f64
      %hk = "attn.kv_head"(%h) {of = "k"} : (i64) -> i64
      %shared = arith.sitofp %hk : i64 to f64
      %t = arith.mulf %s, %own : f64
      %r = arith.mulf %t, %shared : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !kv, !kv, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
