// RUN: attncc opt %s --passes options-into-regions --split-input-file | FileCheck %s
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up --target cpu --split-input-file \
// RUN:   | FileCheck %s --check-prefix CPU
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up --target cuda:sm_80 \
// RUN:   --split-input-file | FileCheck %s --check-prefix GPU

// A check follows the node, and takes its result. A CPU reports the fault, and a GPU stores NaN.
// CHECK-LABEL: module @any_size {
// CHECK: %[[O:[a-z0-9_-]+]] = "attn.flash"
// CHECK: "attn.check_reads"({{.*}}, %[[O]])
// CHECK: faults = ["mask_mod indexes axis 0 of t out of range"]
// CHECK-SAME: sizes = ["N"]
// CPU-LABEL: module @any_size {
// CPU: name = "forward
// CPU: "tile.store_scalar"
// CPU: faults = ["mask_mod indexes axis 0 of t out of range"], name = "check_reads
// GPU-LABEL: module @any_size {
// GPU: name = "forward
// GPU: arith.constant 0x7FC00000
// GPU: "tile.store"
// GPU: {name = "check_reads
module @any_size {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf16>
    %t = "attn.tensor"() {name = "t", shape = ["N"]} : () -> tensor<?xi1>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = "attn.read"(%t, %j) : (tensor<?xi1>, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }) {outputs = ["o"]} : (tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>) -> tensor<1x2x?x16xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x16xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The axis is as long as the keys.
// CHECK-LABEL: module @same_symbol {
// CHECK-NOT: attn.check_reads
module @same_symbol {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf16>
    %t = "attn.tensor"() {name = "t", shape = ["S"]} : () -> tensor<?xi1>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %keep = "attn.read"(%t, %j) : (tensor<?xi1>, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }) {outputs = ["o"]} : (tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>) -> tensor<1x2x?x16xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x16xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @remainder {
// CHECK-NOT: attn.check_reads
module @remainder {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf16>
    %t = "attn.tensor"() {name = "t", shape = [7]} : () -> tensor<7xi1>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %n = arith.constant 7 : i64
      %r = "attn.floor_mod"(%j, %n) : (i64, i64) -> i64
      %keep = "attn.read"(%t, %r) : (tensor<7xi1>, i64) -> i1
      "attn.yield"(%keep) : (i1) -> ()
    }) {outputs = ["o"]} : (tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>, tensor<1x2x?x16xf16>) -> tensor<1x2x?x16xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x16xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Keys may lie before the window of the first query, so the view of them has a first row. On a GPU, the plan kernel
// checks the offsets of packed queries.
// CHECK-LABEL: module @packed_window {
// CHECK: window = [9, -1, 1]
// CPU-LABEL: module @packed_window {
// CPU: first = 5
// CPU-NOT: check_sequences
// GPU-LABEL: module @packed_window {
// GPU: name = "plan
// GPU-NOT: check_sequences
module @packed_window {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = ["T", 2, 16]} : () -> tensor<?x2x16xf16>
    %q = "attn.tensor"() {name = "q", shape = [3]} : () -> tensor<3xi32>
    %kv = "attn.tensor"() {name = "kv", shape = [3]} : () -> tensor<3xi32>
    %o = "attn.sdpa"(%x, %x, %x, %q, %kv) ({}, {})
        {outputs = ["o"], inputs = ["cu_seq_len_q", "cu_seq_len_kv"], left = 9, align = "bottom_right"}
        : (tensor<?x2x16xf16>, tensor<?x2x16xf16>, tensor<?x2x16xf16>, tensor<3xi32>, tensor<3xi32>) -> tensor<?x2x16xf16>
    "attn.output"(%o) {name = "o"} : (tensor<?x2x16xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
