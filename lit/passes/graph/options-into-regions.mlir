// RUN: attncc opt %s --passes options-into-regions --split-input-file | FileCheck %s

// Without a scale it is 1 / sqrt(16), and no other hook is needed.
// CHECK-LABEL: module @default_scale {
// CHECK: "attn.flash"
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[SCALE:[a-z0-9_-]+]] = arith.constant 2.500000e-01
// CHECK: %[[SCALED:[a-z0-9_-]+]] = arith.mulf %[[S]], %[[SCALE]]
// CHECK-NEXT: "attn.yield"(%[[SCALED]])
// CHECK-NOT: ^bb0
module @default_scale {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 16]} : () -> tensor<1x2x?x16xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x16xf32>, tensor<1x2x?x16xf32>, tensor<1x2x?x16xf32>) -> tensor<1x2x?x16xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x16xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// The bias, then the cap, then the mod. A mask's fill skips the last two.
// CHECK-LABEL: module @order {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[BIAS:[a-z0-9_-]+]] = "attn.read"
// CHECK: %[[SUM:[a-z0-9_-]+]] = arith.addf %[[S]], %[[BIAS]]
// CHECK: %[[RATIO:[a-z0-9_-]+]] = arith.divf %[[SUM]],
// CHECK: %[[TANH:[a-z0-9_-]+]] = math.tanh %[[RATIO]]
// CHECK: %[[CAPPED:[a-z0-9_-]+]] = arith.mulf %[[TANH]],
// CHECK: %[[MOD:[a-z0-9_-]+]] = math.sin %[[CAPPED]]
// CHECK: %[[LIMIT:[a-z0-9_-]+]] = arith.constant -8.192000e+03
// CHECK: %[[IS_FILL:[a-z0-9_-]+]] = arith.cmpf olt, %[[BIAS]], %[[LIMIT]]
// CHECK: %[[SCORE:[a-z0-9_-]+]] = arith.select %[[IS_FILL]], %[[SUM]], %[[MOD]]
// CHECK-NEXT: "attn.yield"(%[[SCORE]])
module @order {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %bias = "attn.tensor"() {name = "bias", shape = ["S", "S"]} : () -> tensor<?x?xf64>
    %o = "attn.sdpa"(%x, %x, %x, %bias) ({
    ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
      %r = math.sin %s : f64
      "attn.yield"(%r) : (f64) -> ()
    }, {}) {outputs = ["o"], inputs = ["bias"], scale = 1.0, softcap = 3.0}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<?x?xf64>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// An axis of one element is read at 0.
// CHECK-LABEL: module @broadcast {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: "attn.read"(%{{[0-9]+}}, %[[H]], %c0_i64{{[_0-9]*}}, %[[J]])
// CHECK: in_bounds = ["bias"]
module @broadcast {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %bias = "attn.tensor"() {name = "bias", shape = [2, 1, "S"]} : () -> tensor<2x1x?xf32>
    %o = "attn.sdpa"(%x, %x, %x, %bias) ({}, {}) {outputs = ["o"], inputs = ["bias"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<2x1x?xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @scale_tensor {
// CHECK: ^bb0(%[[S:arg[0-9]+]]: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[SCALE:[a-z0-9_-]+]] = "attn.read"
// CHECK: arith.mulf %[[S]], %[[SCALE]]
module @scale_tensor {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %scale = "attn.tensor"() {name = "scale", shape = [1]} : () -> tensor<1xf64>
    %o = "attn.sdpa"(%x, %x, %x, %scale) ({}, {}) {outputs = ["o"], inputs = ["scale"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xf64>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @causal {
// CHECK: "attn.yield"
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[KEEP:[a-z0-9_-]+]] = arith.cmpi sle, %[[J]], %[[I]]
// CHECK: "attn.yield"(%[[KEEP]])
module @causal {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"], causal = true}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// The diagonal moves by the keys less the queries.
// CHECK-LABEL: module @bottom_right {
// CHECK: "attn.yield"
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[QUERIES:[a-z0-9_-]+]] = "attn.length"(%[[B]]) {axis = 2
// CHECK: %[[KEYS:[a-z0-9_-]+]] = "attn.length"(%[[B]]) {axis = 3
// CHECK: %[[SHIFT:[a-z0-9_-]+]] = arith.subi %[[KEYS]], %[[QUERIES]]
// CHECK: %[[DISTANCE:[a-z0-9_-]+]] = arith.subi %[[J]], %[[I]]
// CHECK: arith.minsi %[[SHIFT]],
// CHECK: arith.cmpi sle, %[[DISTANCE]],
module @bottom_right {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"], causal = true, align = "bottom_right"}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A window with one side has one comparison.
// CHECK-LABEL: module @left_window {
// CHECK: "attn.yield"
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[DISTANCE:[a-z0-9_-]+]] = arith.subi %[[J]], %[[I]]
// CHECK: %[[REACH:[a-z0-9_-]+]] = arith.constant -3 : i64
// CHECK: %[[KEEP:[a-z0-9_-]+]] = arith.cmpi sge, %[[DISTANCE]],
// CHECK-NOT: arith.cmpi
// CHECK: "attn.yield"(%[[KEEP]])
module @left_window {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"], left = 3}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @masks_join {
// CHECK: "attn.yield"
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64, %[[I:arg[0-9]+]]: i64, %[[J:arg[0-9]+]]: i64):
// CHECK: %[[TENSOR:[a-z0-9_-]+]] = "attn.read"(%{{[0-9]+}}, %[[I]], %[[J]])
// CHECK: %[[MOD:[a-z0-9_-]+]] = arith.cmpi ne, %[[I]], %[[J]]
// CHECK: %[[BOTH:[a-z0-9_-]+]] = arith.andi %[[TENSOR]], %[[MOD]]
// CHECK: "attn.yield"(%[[BOTH]])
module @masks_join {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %mask = "attn.tensor"() {name = "mask", shape = ["S", "S"]} : () -> tensor<?x?xi1>
    %o = "attn.sdpa"(%x, %x, %x, %mask) ({}, {
    ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
      %r = arith.cmpi ne, %i, %j : i64
      "attn.yield"(%r) : (i1) -> ()
    }) {outputs = ["o"], inputs = ["mask"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<?x?xi1>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @sinks {
// CHECK: "attn.yield"
// CHECK: ^bb0(%[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64):
// CHECK-NEXT: %[[SINK:[a-z0-9_-]+]] = "attn.read"(%{{[0-9]+}}, %[[H]])
// CHECK-NEXT: "attn.yield"(%[[SINK]])
module @sinks {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %sinks = "attn.tensor"() {name = "sinks", shape = [2]} : () -> tensor<2xf64>
    %o = "attn.sdpa"(%x, %x, %x, %sinks) ({}, {}) {outputs = ["o"], inputs = ["sinks"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<2xf64>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A weight stays if its 16 bits reach p * 65536, and the output is scaled by 1 / (1 - p).
// CHECK-LABEL: module @dropout {
// CHECK: %[[LIMIT:[a-z0-9_-]+]] = arith.constant 49152 : i32
// CHECK: %[[KEEP:[a-z0-9_-]+]] = arith.cmpi sge, {{.*}}, %[[LIMIT]]
// CHECK: "attn.yield"(%[[KEEP]])
// CHECK: arith.constant 4.000000e+00
// CHECK: "attn.yield"({{.*}}) : (f64, f64)
module @dropout {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"], dropout = 0.75, seed = 1}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Lengths decide addresses, so they stay operands, and the bias does not.
// CHECK-LABEL: module @lengths {
// CHECK: %[[X:[a-z0-9_-]+]] = "attn.tensor"() {name = "x"
// CHECK: %[[LENGTHS:[a-z0-9_-]+]] = "attn.tensor"() {name = "seq_len_kv"
// CHECK: "attn.flash"(%[[X]], %[[X]], %[[X]], %[[LENGTHS]])
// CHECK: inputs = ["seq_len_kv"]
module @lengths {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %bias = "attn.tensor"() {name = "bias", shape = ["S"]} : () -> tensor<?xf32>
    %seq_len_kv = "attn.tensor"() {name = "seq_len_kv", shape = [1]} : () -> tensor<1xi32>
    %o = "attn.sdpa"(%x, %x, %x, %bias, %seq_len_kv) ({}, {}) {outputs = ["o"], inputs = ["bias", "seq_len_kv"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<?xf32>, tensor<1xi32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// A node whose results nothing uses is dropped.
// CHECK-LABEL: module @unused {
// CHECK-NOT: "attn.{{(sdpa|flash)}}"
// CHECK: io_dtype
module @unused {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  }) {io_dtype = "f32", name = "g"} : () -> ()
}

// -----

// Each descale is read at the sequence, and at the head of its own tensor.
// CHECK-LABEL: module @descales {
// CHECK: %[[OF_K:[0-9]+]] = "attn.tensor"() {name = "of_k"
// CHECK: %[[OF_V:[0-9]+]] = "attn.tensor"() {name = "of_v"
// CHECK: ^bb0(%{{arg[0-9]+}}: f64, %[[B:arg[0-9]+]]: i64, %[[H:arg[0-9]+]]: i64,
// CHECK: %[[HK:[0-9]+]] = "attn.kv_head"(%[[H]]) {of = "k"}
// CHECK: "attn.read"(%[[OF_K]], %[[B]], %[[HK]])
// CHECK: %[[HV:[0-9]+]] = "attn.kv_head"({{.*}}) {of = "v"}
// CHECK: "attn.read"(%[[OF_V]], %[[HV]])
// CHECK: "attn.yield"({{.*}}) : (f64, f64)
!q = tensor<3x4x1x8xbf16>
!kv = tensor<3x2x64x8xsi8>
module @descales {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [3, 4, 1, 8]} : () -> !q
    %kv = "attn.tensor"() {name = "kv", shape = [3, 2, 64, 8]} : () -> !kv
    %of_k = "attn.tensor"() {name = "of_k", shape = [3, 2]} : () -> tensor<3x2xf32>
    %of_v = "attn.tensor"() {name = "of_v", shape = [2]} : () -> tensor<2xf32>
    %o = "attn.sdpa"(%q, %kv, %kv, %of_k, %of_v) ({}, {}) {outputs = ["o"], inputs = ["descale_k", "descale_v"]}
        : (!q, !kv, !kv, tensor<3x2xf32>, tensor<2xf32>) -> !q
    "attn.output"(%o) {name = "o"} : (!q) -> ()
  }) {io_dtype = "bf16", name = "g"} : () -> ()
}
