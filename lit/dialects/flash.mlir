// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK-LABEL: module @round_trip {
// CHECK: "attn.flash"
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK-NEXT: "attn.yield"(%[[S]])
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK-NEXT: arith.cmpi sle, %[[J]], %[[I]]
// CHECK: %[[KEYS:[a-z0-9_-]+]] = "attn.length"(%arg0) {axis = 3 : i64}
// CHECK-NEXT: "attn.yield"(%arg2, %[[KEYS]])
// CHECK: {banded = true, in_bounds = ["x"], inputs = ["seq_len_kv"], outputs = ["o"]}
module @round_trip {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %seq_len_kv = "attn.tensor"() {name = "seq_len_kv", shape = [1]} : () -> tensor<1xi32>
    %o = "attn.flash"(%x, %x, %x, %seq_len_kv) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      "attn.yield"(%s) : (f64) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = arith.cmpi sle, %j, %i : i64
      "attn.yield"(%keep) : (i1) -> ()
    }, {
    ^bb0(%b: i64, %h: i64, %i0: i64, %i1: i64):
      %keys = "attn.length"(%b) {axis = 3} : (i64) -> i64
      "attn.yield"(%i0, %keys) : (i64, i64) -> ()
    }, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv"], banded = true, in_bounds = ["x"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xi32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: has the input 'bias'; it takes seq_len_q,
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %bias = "attn.tensor"() {name = "bias", shape = [1]} : () -> tensor<1xf32>
  %o = "attn.flash"(%x, %x, %x, %bias) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["bias"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: region 0 must hold one block
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({}, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: mask must take (i32, i32, i32, i32)
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "attn.yield"(%s) : (f32) -> ()
  }, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    %keep = arith.cmpi sle, %j, %i : i64
    "attn.yield"(%keep) : (i1) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: key_range must end in attn.yield of (i64, i64)
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {
  ^bb0(%b: i64, %h: i64, %i0: i64, %i1: i64):
    "attn.yield"(%i0) : (i64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.length: axis is 1; it must be 2 for queries or 3 for keys
func.func @f(%b: i64) {
  %0 = "attn.length"(%b) {axis = 1} : (i64) -> i64
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.length: gives an i32 or an i64
func.func @f(%b: i64) {
  %0 = "attn.length"(%b) {axis = 2} : (i64) -> f32
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: window must hold three numbers or names of inputs
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf16>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], window = ["left", 0, 1]}
      : (tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>) -> tensor<1x2x?x16xf16>
}) {io_dtype = "f16", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.check_reads: needs a size for each fault
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf16>
  "attn.check_reads"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    %true = arith.constant true
    "attn.yield"(%true, %true) : (i1, i1) -> ()
  }) {outputs = [], faults = ["a fault"], sizes = []} : (tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>) -> ()
}) {io_dtype = "f16", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.kv_head: of is 'q'; it must be "k" or "v"
%h = arith.constant 3 : i64
%head = "attn.kv_head"(%h) {of = "q"} : (i64) -> i64

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.kv_head: takes and gives an i32 or an i64
%h = arith.constant 3 : i64
%head = "attn.kv_head"(%h) {of = "k"} : (i64) -> f64

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.summary: kind is 'sum'; it must be "min", "max" or "or"
%sum = "attn.summary"() {kind = "sum", term = 0} : () -> i64

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.summary: term is 0; the terms hook gives 0
%least = "attn.summary"() {kind = "min", term = 0} : () -> i64

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.summary: gives an i64
%least = "attn.summary"() {kind = "min", term = 0} : () -> i32
