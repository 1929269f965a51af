// RUN: not attncc opt %s --passes bound-masks --split-input-file | FileCheck %s

// Keys stop after the last query.
// CHECK-LABEL: module @causal_range {
// CHECK: arith.cmpi sle
// CHECK: "attn.yield"
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64, %[[FIRST_I:arg[0-9]+]]: i64, %[[LAST_I:arg[0-9]+]]: i64):
// CHECK: %[[ONE:[a-z0-9_-]+]] = arith.constant 1 : i64
// CHECK: arith.addi %[[LAST_I]], %[[ONE]]
// CHECK: "attn.yield"({{.*}}) : (i64, i64)
module @causal_range {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = arith.cmpi sle, %j, %i : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A band needs no `non_empty`.
// CHECK-LABEL: module @causal_is_full {
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64, %[[FIRST_I:arg[0-9]+]]: i64, %[[LAST_I:arg[0-9]+]]: i64, %[[FIRST_J:arg[0-9]+]]: i64, %[[LAST_J:arg[0-9]+]]: i64):
// CHECK: %[[ALL:[a-z0-9_-]+]] = arith.cmpi sle, %[[LAST_J]], %[[FIRST_I]]
// CHECK: "attn.yield"(%[[ALL]])
// CHECK-NOT: ^bb0
// CHECK: banded = true
module @causal_is_full {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = arith.cmpi sle, %j, %i : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// j may stand on either side, and be subtracted: i - j < 4 starts at the first query less 3.
// CHECK-LABEL: module @mirrored {
// CHECK: arith.cmpi slt
// CHECK: "attn.yield"
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64, %[[FIRST_I:arg[0-9]+]]: i64, %[[LAST_I:arg[0-9]+]]: i64):
// CHECK: %[[LOW:[a-z0-9_-]+]] = arith.subi %[[FIRST_I]], %c4_i64
// CHECK: arith.addi %[[LOW]], %c1_i64
// CHECK: banded = true
module @mirrored {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %d = arith.subi %i, %j : i64
      %c = arith.constant 4 : i64
      %keep = arith.cmpi slt, %d, %c : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// `or` may leave a hole, so there is a range and both tests, and it is no band.
// CHECK-LABEL: module @union {
// CHECK: "attn.yield"({{.*}}) : (i64, i64)
// CHECK-COUNT-2: %arg5: i64
// CHECK-NOT: banded
module @union {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 4 : i64
      %first = arith.cmpi slt, %j, %c : i64
      %own = arith.cmpi eq, %j, %i : i64
      %keep = arith.ori %first, %own : i1
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// j under a division is not solved for, but intervals still decide tiles.
// CHECK-LABEL: module @unsolved {
// CHECK-NOT: : (i64, i64) -> ()
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64, %[[FIRST_I:arg[0-9]+]]: i64, %[[LAST_I:arg[0-9]+]]: i64, %[[FIRST_J:arg[0-9]+]]: i64, %[[LAST_J:arg[0-9]+]]: i64):
// CHECK-DAG: "attn.floor_div"(%[[FIRST_J]],
// CHECK-DAG: "attn.floor_div"(%[[LAST_J]],
// CHECK-NOT: banded
module @unsolved {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 64 : i64
      %block = "attn.floor_div"(%j, %c) : (i64, i64) -> i64
      %keep = arith.cmpi eq, %block, %h : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Nothing is known of a mask that is read element by element.
// CHECK-LABEL: module @data {
// CHECK-NOT: %arg5: i64
// CHECK-NOT: : (i64, i64) -> ()
// CHECK-NOT: banded
// CHECK: io_dtype
module @data {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %m = "attn.tensor"() {name = "m", shape = ["S", "S"]} : () -> tensor<?x?xi1>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = "attn.read"(%m, %i, %j) : (tensor<?x?xi1>, i64, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A table that is read at i or at j is bounded by its summaries. An equality also compares their filters.
// CHECK-LABEL: module @documents {
// CHECK: "attn.summary"() {kind = "min", term = 0 : i64}
// CHECK: "attn.summary"() {kind = "max", term = 1 : i64}
// CHECK: "attn.summary"() {kind = "or", term = 2 : i64}
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[OF_I:[a-z0-9_-]+]] = "attn.read"(%{{.*}}, %[[I]])
// CHECK: %[[OF_J:[a-z0-9_-]+]] = "attn.read"(%{{.*}}, %[[J]])
// CHECK: "attn.yield"(%[[OF_I]], %[[OF_J]],
module @documents {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %doc = "attn.tensor"() {name = "doc", shape = ["S"]} : () -> tensor<?xi64>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %of_i = "attn.read"(%doc, %i) : (tensor<?xi64>, i64) -> i64
      %of_j = "attn.read"(%doc, %j) : (tensor<?xi64>, i64) -> i64
      %keep = arith.cmpi eq, %of_i, %of_j : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A sum that may wrap round is not solved.
// CHECK-LABEL: module @overflow {
// CHECK-NOT: : (i64, i64) -> ()
// CHECK-NOT: banded
// CHECK: io_dtype
module @overflow {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %c = arith.constant 9223372036854775807 : i64
      %far = arith.addi %j, %c : i64
      %keep = arith.cmpi sle, %far, %i : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @no_mask {
// CHECK-NOT: %arg5: i64
// CHECK-NOT: : (i64, i64) -> ()
// CHECK-NOT: banded
// CHECK: io_dtype
module @no_mask {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: has narrow hooks; run bound-masks before narrow-types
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

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: arith.mulsi_extended: mask may hold only ops that give one scalar
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    %low, %high = arith.mulsi_extended %i, %j : i64
    %keep = arith.cmpi sle, %j, %i : i64
    "attn.yield"(%keep) : (i1) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: arith.cmpi: uses a value before it is defined
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    %keep = arith.cmpi sle, %j, %late : i64
    %late = arith.addi %i, %i : i64
    "attn.yield"(%keep) : (i1) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()
