// RUN: attncc opt %s --passes narrow-types --split-input-file | FileCheck %s

// CHECK-LABEL: module @floats {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f32, %[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: math.tanh %[[S]] : f32
module @floats {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.tanh %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// The accumulator of f64 inputs is f64.
// CHECK-LABEL: module @f64_inputs {
// CHECK: ^bb0(%[[S:[a-z0-9_-]+]]: f64, %{{arg[0-9]+}}: i32
// CHECK-NEXT: math.tanh %[[S]] : f64
module @f64_inputs {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf64>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.tanh %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], compute_dtype = "f64"}
        : (tensor<1x2x?x8xf64>, tensor<1x2x?x8xf64>, tensor<1x2x?x8xf64>) -> tensor<1x2x?x8xf64>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf64>) -> ()
  }) {io_dtype = "f64", name = "g"} : () -> ()
}

// -----

// A finite number stays finite.
// CHECK-LABEL: module @huge_constant {
// CHECK: arith.constant -3.40282347E+38 : f32
module @huge_constant {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant -1.0e300 : f64
      %r = arith.addf %s, %c : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @difference {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: arith.subi %[[I]], %[[J]] : i32
module @difference {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %r = arith.subi %i, %j : i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Two positions near 2^30, with a tile's padding, pass 2^31.
// CHECK-LABEL: module @wide_sum {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: %[[WIDE_I:[a-z0-9_-]+]] = arith.extsi %[[I]]
// CHECK-NEXT: %[[WIDE_J:[a-z0-9_-]+]] = arith.extsi %[[J]]
// CHECK-NEXT: arith.addi %[[WIDE_I]], %[[WIDE_J]] : i64
module @wide_sum {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %r = arith.addi %i, %j : i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Static lengths bound a product.
// CHECK-LABEL: module @short_product {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: arith.muli %[[I]], %[[J]] : i32
module @short_product {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 4096, 8]} : () -> tensor<1x2x4096x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %r = arith.muli %i, %j : i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x4096x8xf32>, tensor<1x2x4096x8xf32>, tensor<1x2x4096x8xf32>) -> tensor<1x2x4096x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x4096x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A shift rounds down, as Python does, whatever the sign.
// CHECK-LABEL: module @power_of_two {
// CHECK: %[[D:[a-z0-9_-]+]] = arith.subi
// CHECK: arith.shrsi %[[D]], %c3_i32
// CHECK-NOT: arith.div
module @power_of_two {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %d = arith.subi %i, %j : i64
      %c = arith.constant 8 : i64
      %r = "attn.floor_div"(%d, %c) : (i64, i64) -> i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @unsigned {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NOT: arith.select
// CHECK: arith.remui %[[J]], %c3_i32
module @unsigned {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 3 : i64
      %r = "attn.floor_mod"(%j, %c) : (i64, i64) -> i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A divisor that could trap is replaced by 1.
// CHECK-LABEL: module @any_divisor {
// CHECK: %[[SAFE:[a-z0-9_-]+]] = arith.select %{{[0-9]+}}, %c1_i64
// CHECK: arith.divsi {{.*}}, %[[SAFE]] : i64
module @any_divisor {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %r = "attn.floor_div"(%j, %i) : (i64, i64) -> i64
      %keep = arith.cmpi sle, %r, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @plain_index {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: "attn.read"(%{{[0-9]+}}, %[[J]])
module @plain_index {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %m = "attn.tensor"() {name = "m", shape = [9]} : () -> tensor<9xi1>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = "attn.read"(%m, %j) : (tensor<9xi1>, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// It counts from the end, and stops at 0.
// CHECK-LABEL: module @negative_index {
// CHECK: %[[D:[a-z0-9_-]+]] = arith.subi
// CHECK: %[[SIZE:[a-z0-9_-]+]] = "attn.dim"
// CHECK: %[[FROM_END:[a-z0-9_-]+]] = arith.addi %[[D]], %[[SIZE]]
// CHECK: %[[EITHER:[a-z0-9_-]+]] = arith.select %{{[0-9]+}}, %[[FROM_END]], %[[D]]
// CHECK: %[[INDEX:[a-z0-9_-]+]] = arith.maxsi %[[EITHER]], %c0
// CHECK: "attn.read"(%{{[0-9]+}}, %[[INDEX]])
module @negative_index {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %m = "attn.tensor"() {name = "m", shape = [9]} : () -> tensor<9xi1>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %d = arith.subi %i, %j : i64
      %keep = "attn.read"(%m, %d) : (tensor<9xi1>, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @already_narrow {
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i32, %[[H:arg[0-9]+]]: i32, %[[I:arg[0-9]+]]: i32, %[[J:arg[0-9]+]]: i32):
// CHECK-NEXT: arith.cmpi sle, %[[J]], %[[I]] : i32
module @already_narrow {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %i : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A wide op stays in f64, and so does its constant.
// CHECK-LABEL: module @wide {
// CHECK: %[[C:[a-z0-9_-]+]] = arith.constant 1.000000e-01 : f64
// CHECK: %[[D:[0-9]+]] = arith.subf %{{[0-9]+}}, %[[C]] : f64
// CHECK: arith.truncf %[[D]] : f64 to f32
!x = tensor<1x2x64x8xf32>
module @wide {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %t = "attn.tensor"() {name = "t", shape = [64]} : () -> tensor<64xf64>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %ti = "attn.read"(%t, %i) : (tensor<64xf64>, i64) -> f64
      %c = arith.constant 0.1 : f64
      %d = arith.subf %ti, %c {attn.wide = true} : f64
      %r = arith.addf %s, %d : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Only a power that is not exact goes through exp2.
// CHECK-LABEL: module @powers {
// CHECK: math.exp2
// CHECK: math.powf {{.*}} {attn.exact = true} : f32
!x = tensor<1x2x64x8xf32>
module @powers {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 64, 8]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 10.0 : f64
      %p = math.powf %c, %s : f64
      %r = math.powf %c, %p {attn.exact = true} : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}
