// RUN: not attncc opt %s --split-input-file | FileCheck %s

// A graph with a broadcast bias and both mods prints as it was written.
// CHECK: %[[T:.*]] = "attn.tensor"() {name = "t", shape = [1, "S"]}
// CHECK: "attn.sdpa"
// CHECK: "attn.read"(%[[T]],
// CHECK: "attn.floor_mod"
// CHECK: {inputs = ["bias"], left = 3 : i64, outputs = ["o"]}
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [1, "S"]} : () -> tensor<1x?xf64>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = "attn.read"(%t, %b, %j) : (tensor<1x?xf64>, i64, i64) -> f64
    "attn.yield"(%x) : (f64) -> ()
  }, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    %r = "attn.floor_mod"(%i, %j) : (i64, i64) -> i64
    %keep = arith.cmpi eq, %r, %h : i64
    "attn.yield"(%keep) : (i1) -> ()
  }) {outputs = ["o"], inputs = ["bias"], left = 3}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x?xf64>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}io_dtype is 'i32'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "i32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}S has bounds (5, 2)
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {bounds = {S = [5, 2]}, io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}a graph holds only tensors, nodes and outputs
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %c = arith.constant 1 : i64
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}a graph holds its tensors first
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<f32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}two tensors have the name 'q'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "q", shape = []} : () -> tensor<f32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}two tensors have the uid 1
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [], uid = 1} : () -> tensor<f32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o", uid = 1} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}again is the same result as o
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  "attn.output"(%o) {name = "again"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}t has type i16
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<i16>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}t has shape (2,), so its type is tensor<2xf32>
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [2]} : () -> tensor<3xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}t is passed by value, so it must have one element
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [2], by_value = true} : () -> tensor<2xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}o has strides (1,); it needs one for each of its 4 axes
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o", strides = [1]} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}its elements must not overlap
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o", strides = [0, 4, "row", 1]} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}scale is inf; it must be from
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], scale = 0x7FF0000000000000 : f64}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}softcap is -1.0
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], softcap = -1.0}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}left is -2
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], left = -2}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}align is 'top'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], align = "top"}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}compute_dtype is 'tf32'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], compute_dtype = "tf32"}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}mma_dtype is 'i8'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], mma_dtype = "i8"}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}implementation is 'fast'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], implementation = "fast"}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}has the unknown attribute padding
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {}) {outputs = ["o"], padding = 0.5}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}has the input 'rope'
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [2]} : () -> tensor<2xf32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["rope"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<2xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}scale is given twice
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<f32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["scale"], scale = 1.0}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<f32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}scale has shape (2,); it must have one element
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = [2]} : () -> tensor<2xf32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["scale"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<2xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}right has type f32; it must be i32 or i64
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<f32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["right"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<f32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}bias has type bool; it must be a float type
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<i1>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["bias"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<i1>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}mask has type f32; it must be bool
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<f32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["mask"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<f32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}bias has shape ('T',); it must broadcast to (1, 2, 'S', 'S')
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = ["T"]} : () -> tensor<?xf32>
  %o = "attn.sdpa"(%q, %q, %q, %t) ({}, {}) {outputs = ["o"], inputs = ["bias"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<?xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}mask_mod must end in attn.yield of (i1)
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {
  ^bb0(%b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%i) : (i64) -> ()
  }) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}attn.detach: operands and result must be f64
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = "attn.detach"(%i) : (i64) -> f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}attn.tie must be a float
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = arith.maximumf %s, %s {attn.tie = "half"} : f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}math.erf: score_mod may not hold this op
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = math.erf %s : f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}score_mod may use only its arguments and the values that it defined earlier
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = math.exp %y : f64
    %y = math.exp %x : f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}score_mod computes only with scalars
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %v = arith.constant dense<1.0> : vector<2xf64>
    %x = math.exp %s : f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}attn.read: has 1 indices for a tensor with 0 axes
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %t = "attn.tensor"() {name = "t", shape = []} : () -> tensor<f64>
  %o = "attn.sdpa"(%q, %q, %q) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %x = "attn.read"(%t, %i) : (tensor<f64>, i64) -> f64
    "attn.yield"(%x) : (f64) -> ()
  }, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Packed queries meet paged keys, and the scores have all their tokens and pages * page_size keys.
// CHECK: outputs = ["rng_dump"]{{.*}} -> tensor<3x2x9x20xf32>
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [9, 2, 8]} : () -> tensor<9x2x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [7, 1, 4, 8]} : () -> tensor<7x1x4x8xf32>
  %cu_seq_len_q = "attn.tensor"() {name = "cu_seq_len_q", shape = [4]} : () -> tensor<4xi32>
  %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [3, 5]} : () -> tensor<3x5xi32>
  %page_table_v = "attn.tensor"() {name = "page_table_v", shape = [3, 1, 5, 1]} : () -> tensor<3x1x5x1xi64>
  %o = "attn.sdpa"(%q, %k, %k, %cu_seq_len_q, %page_table_k, %page_table_v) ({}, {})
      {outputs = ["rng_dump"], inputs = ["cu_seq_len_q", "page_table_k", "page_table_v"]}
      : (tensor<9x2x8xf32>, tensor<7x1x4x8xf32>, tensor<7x1x4x8xf32>, tensor<4xi32>, tensor<3x5xi32>, tensor<3x1x5x1xi64>) -> tensor<3x2x9x20xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}q has shape (9, 2, 8); it must be {{.*}} with cu_seq_len_q
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [9, 2, 8]} : () -> tensor<9x2x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {})
      {outputs = ["o"]}
      : (tensor<9x2x8xf32>, tensor<9x2x8xf32>, tensor<9x2x8xf32>) -> tensor<9x2x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}seq_len_q and cu_seq_len_q are both given
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %seq_len_q = "attn.tensor"() {name = "seq_len_q", shape = [1]} : () -> tensor<1xi32>
  %cu_seq_len_q = "attn.tensor"() {name = "cu_seq_len_q", shape = [2]} : () -> tensor<2xi32>
  %o = "attn.sdpa"(%q, %q, %q, %seq_len_q, %cu_seq_len_q) ({}, {})
      {outputs = ["o"], inputs = ["seq_len_q", "cu_seq_len_q"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xi32>, tensor<2xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}both must be packed, or neither
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [9, 2, 8]} : () -> tensor<9x2x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 9, 8]} : () -> tensor<1x2x9x8xf32>
  %cu_seq_len_kv = "attn.tensor"() {name = "cu_seq_len_kv", shape = [2]} : () -> tensor<2xi32>
  %o = "attn.sdpa"(%q, %k, %v, %cu_seq_len_kv) ({}, {})
      {outputs = ["o"], inputs = ["cu_seq_len_kv"]}
      : (tensor<1x2x?x8xf32>, tensor<9x2x8xf32>, tensor<1x2x9x8xf32>, tensor<2xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}seq_len_q has type f32; it must be i32 or i64
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %seq_len_q = "attn.tensor"() {name = "seq_len_q", shape = [1]} : () -> tensor<1xf32>
  %o = "attn.sdpa"(%q, %q, %q, %seq_len_q) ({}, {})
      {outputs = ["o"], inputs = ["seq_len_q"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}seq_len_q has shape (1, 1); it must be [B] or
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %seq_len_q = "attn.tensor"() {name = "seq_len_q", shape = [1, 1]} : () -> tensor<1x1xi32>
  %o = "attn.sdpa"(%q, %q, %q, %seq_len_q) ({}, {})
      {outputs = ["o"], inputs = ["seq_len_q"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x1xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}the batch sizes are {{.*}} 2 in seq_len_kv
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %seq_len_kv = "attn.tensor"() {name = "seq_len_kv", shape = [2]} : () -> tensor<2xi32>
  %o = "attn.sdpa"(%q, %q, %q, %seq_len_kv) ({}, {})
      {outputs = ["o"], inputs = ["seq_len_kv"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<2xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}cu_seq_len_q has shape (1,); it must have one more entry
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %cu_seq_len_q = "attn.tensor"() {name = "cu_seq_len_q", shape = [1]} : () -> tensor<1xi32>
  %o = "attn.sdpa"(%q, %q, %q, %cu_seq_len_q) ({}, {})
      {outputs = ["o"], inputs = ["cu_seq_len_q"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}page_table_k has shape (1,); it must be [B, pages] or
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [1]} : () -> tensor<1xi32>
  %o = "attn.sdpa"(%q, %q, %q, %page_table_k) ({}, {})
      {outputs = ["o"], inputs = ["page_table_k"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}with page_table_k it must be [n_pages, heads, page_size, dim]
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [9, 2, 8]} : () -> tensor<9x2x8xf32>
  %cu_seq_len_kv = "attn.tensor"() {name = "cu_seq_len_kv", shape = [2]} : () -> tensor<2xi32>
  %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [1, 2]} : () -> tensor<1x2xi32>
  %o = "attn.sdpa"(%q, %k, %k, %cu_seq_len_kv, %page_table_k) ({}, {})
      {outputs = ["o"], inputs = ["cu_seq_len_kv", "page_table_k"]}
      : (tensor<1x2x?x8xf32>, tensor<9x2x8xf32>, tensor<9x2x8xf32>, tensor<2xi32>, tensor<1x2xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}v has length 9; it must match k's, 8
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [5, 2, 4, 8]} : () -> tensor<5x2x4x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 9, 8]} : () -> tensor<1x2x9x8xf32>
  %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [1, 2]} : () -> tensor<1x2xi32>
  %o = "attn.sdpa"(%q, %k, %v, %page_table_k) ({}, {})
      {outputs = ["o"], inputs = ["page_table_k"]}
      : (tensor<1x2x?x8xf32>, tensor<5x2x4x8xf32>, tensor<1x2x9x8xf32>, tensor<1x2xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}the page table reaches 2147483648 keys
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [5, 2, 4, 8]} : () -> tensor<5x2x4x8xf32>
  %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [1, 536870912]} : () -> tensor<1x536870912xi32>
  %page_table_v = "attn.tensor"() {name = "page_table_v", shape = [1, 536870912]} : () -> tensor<1x536870912xi32>
  %o = "attn.sdpa"(%q, %k, %k, %page_table_k, %page_table_v) ({}, {})
      {outputs = ["o"], inputs = ["page_table_k", "page_table_v"]}
      : (tensor<1x2x?x8xf32>, tensor<5x2x4x8xf32>, tensor<5x2x4x8xf32>, tensor<1x536870912xi32>, tensor<1x536870912xi32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}sinks has shape (1,); it must be (2,) or
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %sinks = "attn.tensor"() {name = "sinks", shape = [1]} : () -> tensor<1xf32>
  %o = "attn.sdpa"(%q, %q, %q, %sinks) ({}, {})
      {outputs = ["o"], inputs = ["sinks"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}alibi has shape (3, 2); it must be (2,) or (1, 2)
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %alibi = "attn.tensor"() {name = "alibi", shape = [3, 2]} : () -> tensor<3x2xf32>
  %o = "attn.sdpa"(%q, %q, %q, %alibi) ({}, {})
      {outputs = ["o"], inputs = ["alibi"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<3x2xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}block_mask has type bool; it must be u8
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %block_mask = "attn.tensor"() {name = "block_mask", shape = [1, 1, 1, 1]} : () -> tensor<1x1x1x1xi1>
  %o = "attn.sdpa"(%q, %q, %q, %block_mask) ({}, {})
      {outputs = ["o"], inputs = ["block_mask"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x1x1x1xi1>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}block_mask has shape (1, 1, 1, 1); it must be [1 or 1, 2 or 1, 2, 1]
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 129, 8]} : () -> tensor<1x2x129x8xf32>
  %block_mask = "attn.tensor"() {name = "block_mask", shape = [1, 1, 1, 1]} : () -> tensor<1x1x1x1xi8>
  %o = "attn.sdpa"(%q, %q, %q, %block_mask) ({}, {})
      {outputs = ["o"], inputs = ["block_mask"]}
      : (tensor<1x2x129x8xf32>, tensor<1x2x129x8xf32>, tensor<1x2x129x8xf32>, tensor<1x1x1x1xi8>) -> tensor<1x2x129x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}dropout is 1.0; it must be at least 0 and below 1
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {})
      {outputs = ["o"], dropout = 1.0, seed = 1}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}dropout is 0.5 and there is no seed
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {})
      {outputs = ["o"], dropout = 0.5}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}with dropout_mask, dropout must be 0
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %dropout_mask = "attn.tensor"() {name = "dropout_mask", shape = [1]} : () -> tensor<1xi1>
  %o = "attn.sdpa"(%q, %q, %q, %dropout_mask) ({}, {})
      {outputs = ["o"], inputs = ["dropout_mask"], dropout = 0.5, seed = 1}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xi1>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}scale_o is 1e+31
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {})
      {outputs = ["o"], scale_o = 1.0e31}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}amax_o has type tensor<2xf32>; it must be tensor<1xf32>
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%q, %q, %q) ({}, {})
      {outputs = ["amax_o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<2xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}k has type u8; it must match q, f16, or be one of f8e4m3, f8e5m2, i8
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf16>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xi8>
  %o = "attn.sdpa"(%q, %k, %q) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x4x8xf16>, tensor<1x2x4x8xi8>, tensor<1x2x4x8xf16>) -> tensor<1x2x4x8xf16>
}) {io_dtype = "f16", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}descale_k has shape (4,); it must have one element, or broadcast to (1, 2)
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 4, 4, 8]} : () -> tensor<1x4x4x8xf16>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xsi8>
  %descale = "attn.tensor"() {name = "descale", shape = [4]} : () -> tensor<4xf32>
  %o = "attn.sdpa"(%q, %k, %k, %descale) ({}, {}) {outputs = ["o"], inputs = ["descale_k"]}
      : (tensor<1x4x4x8xf16>, tensor<1x2x4x8xsi8>, tensor<1x2x4x8xsi8>, tensor<4xf32>) -> tensor<1x4x4x8xf16>
}) {io_dtype = "f16", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}x is i8, so it is not by value
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1], by_value = true} : () -> tensor<1xsi8>
}) {io_dtype = "f16", name = "g"} : () -> ()
