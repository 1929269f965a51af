// RUN: not attncc opt %s --split-input-file | FileCheck %s

// A result may be an output and an operand.
// CHECK: %[[T:.*]] = "attn.transpose"
// CHECK: "attn.matmul"(%{{.*}}, %[[T]]) {shape = [2, 2]}
// CHECK: "attn.output"(%[[T]])
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, "S"]} : () -> tensor<2x?xf32>
  %t = "attn.transpose"(%x) {shape = ["S", 2]} : (tensor<2x?xf32>) -> tensor<?x2xf32>
  %y = "attn.matmul"(%x, %t) {shape = [2, 2]} : (tensor<2x?xf32>, tensor<?x2xf32>) -> tensor<2x2xf32>
  "attn.output"(%t) {name = "t"} : (tensor<?x2xf32>) -> ()
  "attn.output"(%y) {name = "y"} : (tensor<2x2xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}each operand must be one of the graph's inputs, or the result of an earlier node
"attn.graph"() ({
  %y = "attn.softmax"(%y) {shape = [2]} : (tensor<2xf32>) -> tensor<2xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}an operand is passed by value; it must be in memory
"attn.graph"() ({
  %x = "attn.tensor"() {by_value = true, name = "x", shape = [1]} : () -> tensor<1xf32>
  %y = "attn.softmax"(%x) {shape = [1]} : (tensor<1xf32>) -> tensor<1xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}has one result, and so no attribute outputs
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.softmax"(%x) {outputs = ["a", "b"], shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}shape is (2, 3); its operands give (3, 2)
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.transpose"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}gives i16; it must be one of
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xi16>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}gives tensor<2x?xf32>; it must be tensor<2x3xf32>
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x?xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}gives f16; its operands give f32
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf16>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}x has type i32; it must be a float type
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xi32>
  %y = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xi32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}x has shape (); it must have at least one axis
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = []} : () -> tensor<f32>
  %y = "attn.softmax"(%x) {shape = []} : (tensor<f32>) -> tensor<f32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}a has shape (3,); it must have at least 2 axes
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [3]} : () -> tensor<3xf32>
  %y = "attn.matmul"(%x, %x) {shape = []} : (tensor<3xf32>, tensor<3xf32>) -> tensor<f32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}b must have 3 rows
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.matmul"(%x, %x) {shape = [2, 3]} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}the shapes (2, 3) and ('S',) do not broadcast
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %s = "attn.tensor"() {name = "s", shape = ["S"]} : () -> tensor<?xf32>
  %y = "attn.pointwise"(%x, %s) ({
  ^bb0(%a: f64, %b: f64):
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = [2, 3]} : (tensor<2x3xf32>, tensor<?xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}axes is (0, -1); for each of its axes it must name another of (2, 3), or be -1
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.view"(%x) {axes = [0, -1], shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}needs at least one operand
"attn.graph"() ({
  %y = "attn.pointwise"() ({
  ^bb0(%a: f64):
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = []} : () -> tensor<f32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}body must take (i64)
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xi32>
  %y = "attn.pointwise"(%x) ({
  ^bb0(%a: f64):
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = [2, 3]} : (tensor<2x3xi32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}body must end in attn.yield of (i1)
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.pointwise"(%x) ({
  ^bb0(%a: f64):
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xi1>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}body may not read a tensor
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = []} : () -> tensor<f32>
  %y = "attn.pointwise"(%x) ({
  ^bb0(%a: f64):
    %r = "attn.read"(%x) : (tensor<f32>) -> f32
    "attn.yield"(%a) : (f64) -> ()
  }) {shape = []} : (tensor<f32>) -> tensor<f32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}body may not hold this op
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %y = "attn.pointwise"(%x) ({
  ^bb0(%a: f64):
    %r = math.erf %a : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}a tensor that score_mod reads must be one of the graph's inputs, or the result of an earlier node
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 1, 1, 8]} : () -> tensor<1x1x1x8xf32>
  %o, %m = "attn.sdpa"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    %r = "attn.read"(%m, %b) : (tensor<1xf32>, i64) -> f32
    "attn.yield"(%s) : (f64) -> ()
  }, {}) {outputs = ["o", "amax_s"]}
      : (tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>) -> (tensor<1x1x1x8xf32>, tensor<1xf32>)
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}seq_len_q must be one of the graph's inputs
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 1, 1, 8]} : () -> tensor<1x1x1x8xf32>
  %n = "attn.tensor"() {name = "n", shape = [1]} : () -> tensor<1xi32>
  %m = "attn.pointwise"(%n) ({
  ^bb0(%a: i64):
    "attn.yield"(%a) : (i64) -> ()
  }) {shape = [1]} : (tensor<1xi32>) -> tensor<1xi32>
  %o = "attn.sdpa"(%x, %x, %x, %m) ({}, {}) {inputs = ["seq_len_q"], outputs = ["o"]}
      : (tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<1xi32>) -> tensor<1x1x1x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}implementation 'composite' does not take cu_seq_len_q
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 1, 1, 8]} : () -> tensor<1x1x1x8xf32>
  %n = "attn.tensor"() {name = "n", shape = [2]} : () -> tensor<2xi32>
  %o = "attn.sdpa"(%x, %x, %x, %n) ({}, {}) {implementation = "composite", inputs = ["cu_seq_len_q"], outputs = ["o"]}
      : (tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<2xi32>) -> tensor<1x1x1x8xf32>
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}an operand has type i8, which only attention's k and v may have
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xsi8>
  %t = "attn.transpose"(%x) {shape = [3, 2]} : (tensor<2x3xsi8>) -> tensor<3x2xsi8>
}) {io_dtype = "f32", name = "g"} : () -> ()
