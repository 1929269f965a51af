// RUN: attncc opt %s --split-input-file --passes fuse-attention | FileCheck %s

// A number that scales q becomes the scale, and nothing else is left.
// CHECK-LABEL: "attn.graph"
// CHECK-NEXT: %[[Q:.*]] = "attn.tensor"
// CHECK-NEXT: %[[K:.*]] = "attn.tensor"
// CHECK-NEXT: %[[V:.*]] = "attn.tensor"
// CHECK-NEXT: %[[O:.*]] = "attn.sdpa"(%[[Q]], %[[K]], %[[V]])
// CHECK-NEXT: }, {
// CHECK-NEXT: scale = 2.500000e-01
// CHECK-NEXT: "attn.output"(%[[O]])
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %qs = "attn.pointwise"(%q) ({
  ^bb0(%a: f64):
    %c = arith.constant 4.0 : f64
    %r = arith.divf %a, %c : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x8xf32>) -> tensor<1x2x4x8xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%qs, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%s) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A transposed bias is read in the score mod, with its indices swapped.
// CHECK-LABEL: "attn.graph"
// CHECK: %[[BIAS:.*]] = "attn.tensor"() {name = "bias"
// CHECK-NEXT: "attn.sdpa"
// CHECK-NEXT: (%[[S:.*]]: f64, %{{.*}}: i64, %{{.*}}: i64, %[[I:.*]]: i64, %[[J:.*]]: i64)
// CHECK-NEXT: "attn.read"(%[[BIAS]], %[[J]], %[[I]])
// CHECK: arith.addf %[[S]],
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %bias = "attn.tensor"() {name = "bias", shape = [6, 4]} : () -> tensor<6x4xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %bt = "attn.transpose"(%bias) {shape = [4, 6]} : (tensor<6x4xf32>) -> tensor<4x6xf32>
  %t = "attn.pointwise"(%s, %bt) ({
  ^bb0(%a: f64, %b: f64):
    %r = arith.addf %a, %b : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>, tensor<4x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%t) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A choice of minus infinity becomes the mask mod, and leaves no score mod.
// CHECK-LABEL: "attn.graph"
// CHECK: "attn.sdpa"
// CHECK-NEXT: }, {
// CHECK: %[[KEEP:.*]] = "attn.read"
// CHECK-NEXT: "attn.yield"(%[[KEEP]])
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %keep = "attn.tensor"() {name = "keep", shape = [4, 6]} : () -> tensor<4x6xi1>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %t = "attn.pointwise"(%keep, %s) ({
  ^bb0(%c: i1, %a: f64):
    %low = arith.constant 0xFFF0000000000000 : f64
    %r = arith.select %c, %a, %low : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [1, 2, 4, 6]} : (tensor<4x6xi1>, tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%t) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// So does a mask that is added, here one that is true where it hides.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: arith.select
// CHECK: }, {
// CHECK: %[[KEEP:.*]] = arith.xori
// CHECK-NEXT: "attn.yield"(%[[KEEP]])
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %keep = "attn.tensor"() {name = "keep", shape = [4, 6]} : () -> tensor<4x6xi1>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %m = "attn.pointwise"(%keep) ({
  ^bb0(%c: i1):
    %low = arith.constant 0xFFF0000000000000 : f64
    %zero = arith.constant 0.0 : f64
    %r = arith.select %c, %low, %zero : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [4, 6]} : (tensor<4x6xi1>) -> tensor<4x6xf32>
  %t = "attn.pointwise"(%s, %m) ({
  ^bb0(%a: f64, %b: f64):
    %r = arith.addf %a, %b : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>, tensor<4x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%t) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Minus infinity does not survive a tanh, so this is no mask.
// CHECK-LABEL: "attn.graph"
// CHECK: arith.select
// CHECK-NEXT: math.tanh
// CHECK: }, {
// CHECK-NEXT: })
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %keep = "attn.tensor"() {name = "keep", shape = [4, 6]} : () -> tensor<4x6xi1>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %t = "attn.pointwise"(%keep, %s) ({
  ^bb0(%c: i1, %a: f64):
    %low = arith.constant 0xFFF0000000000000 : f64
    %r = arith.select %c, %a, %low : f64
    %capped = math.tanh %r : f64
    "attn.yield"(%capped) : (f64) -> ()
  }) {shape = [1, 2, 4, 6]} : (tensor<4x6xi1>, tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%t) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Nor is a choice that depends on the score.
// CHECK-LABEL: "attn.graph"
// CHECK: arith.select
// CHECK: }, {
// CHECK-NEXT: })
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %t = "attn.pointwise"(%s) ({
  ^bb0(%a: f64):
    %low = arith.constant 0xFFF0000000000000 : f64
    %zero = arith.constant 0.0 : f64
    %c = arith.cmpf ogt, %a, %zero : f64
    %r = arith.select %c, %a, %low : f64
    "attn.yield"(%r) : (f64) -> ()
  }) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%t) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Keys that come transposed, for all batches and heads, are viewed as one head.
// CHECK-LABEL: "attn.graph"
// CHECK: %[[K:.*]] = "attn.view"(%{{.*}}) {axes = [-1, -1, 1, 0], shape = [3, 1, 6, 8]}
// CHECK-NEXT: "attn.sdpa"(%{{.*}}, %[[K]], %{{.*}})
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [3, 2, 4, 8]} : () -> tensor<3x2x4x8xf32>
  %kt = "attn.tensor"() {name = "kt", shape = [8, 6]} : () -> tensor<8x6xf32>
  %v = "attn.tensor"() {name = "v", shape = [3, 2, 6, 8]} : () -> tensor<3x2x6x8xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [3, 2, 4, 6]} : (tensor<3x2x4x8xf32>, tensor<8x6xf32>) -> tensor<3x2x4x6xf32>
  %p = "attn.softmax"(%s) {shape = [3, 2, 4, 6]} : (tensor<3x2x4x6xf32>) -> tensor<3x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [3, 2, 4, 8]} : (tensor<3x2x4x6xf32>, tensor<3x2x6x8xf32>) -> tensor<3x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<3x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// It declines when the weights are an output.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.sdpa
// CHECK: "attn.softmax"
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%s) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
  "attn.output"(%p) {name = "p"} : (tensor<1x2x4x6xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// It declines when another node takes the scores.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.sdpa
// CHECK: "attn.softmax"
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, 8, 6]} : (tensor<1x2x6x8xf32>) -> tensor<1x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x8xf32>, tensor<1x2x8x6xf32>) -> tensor<1x2x4x6xf32>
  %st = "attn.transpose"(%s) {shape = [1, 2, 6, 4]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x6x4xf32>
  %p = "attn.softmax"(%s) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
  "attn.output"(%st) {name = "st"} : (tensor<1x2x6x4xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// It declines three batch axes.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.sdpa
// CHECK: "attn.softmax"
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [2, 2, 2, 4, 8]} : () -> tensor<2x2x2x4x8xf32>
  %k = "attn.tensor"() {name = "k", shape = [2, 2, 2, 6, 8]} : () -> tensor<2x2x2x6x8xf32>
  %v = "attn.tensor"() {name = "v", shape = [2, 2, 2, 6, 8]} : () -> tensor<2x2x2x6x8xf32>
  %kt = "attn.transpose"(%k) {shape = [2, 2, 2, 8, 6]} : (tensor<2x2x2x6x8xf32>) -> tensor<2x2x2x8x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [2, 2, 2, 4, 6]} : (tensor<2x2x2x4x8xf32>, tensor<2x2x2x8x6xf32>) -> tensor<2x2x2x4x6xf32>
  %p = "attn.softmax"(%s) {shape = [2, 2, 2, 4, 6]} : (tensor<2x2x2x4x6xf32>) -> tensor<2x2x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [2, 2, 2, 4, 8]} : (tensor<2x2x2x4x6xf32>, tensor<2x2x2x6x8xf32>) -> tensor<2x2x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<2x2x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// It declines a symbolic head size.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.sdpa
// CHECK: "attn.softmax"
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 4, "D"]} : () -> tensor<1x2x4x?xf32>
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 6, "D"]} : () -> tensor<1x2x6x?xf32>
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 6, 8]} : () -> tensor<1x2x6x8xf32>
  %kt = "attn.transpose"(%k) {shape = [1, 2, "D", 6]} : (tensor<1x2x6x?xf32>) -> tensor<1x2x?x6xf32>
  %s = "attn.matmul"(%q, %kt) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x?xf32>, tensor<1x2x?x6xf32>) -> tensor<1x2x4x6xf32>
  %p = "attn.softmax"(%s) {shape = [1, 2, 4, 6]} : (tensor<1x2x4x6xf32>) -> tensor<1x2x4x6xf32>
  %o = "attn.matmul"(%p, %v) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x6xf32>, tensor<1x2x6x8xf32>) -> tensor<1x2x4x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x4x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A node that no output needs is dropped.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.softmax
// CHECK: "attn.transpose"
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [2, 3]} : () -> tensor<2x3xf32>
  %p = "attn.softmax"(%x) {shape = [2, 3]} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %t = "attn.transpose"(%x) {shape = [3, 2]} : (tensor<2x3xf32>) -> tensor<3x2xf32>
  "attn.output"(%t) {name = "t"} : (tensor<3x2xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// A cast of an fp8 k is not stored: the node widens it as it loads.
// CHECK-LABEL: "attn.graph"
// CHECK-NOT: attn.pointwise
// CHECK: "attn.sdpa"
// CHECK: (tensor<1x2x4x8xf32>, tensor<1x2x4x8xf8E4M3FN>, tensor<1x2x4x8xf32>)
!x = tensor<1x2x4x8xf32>
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, 4, 8]} : () -> !x
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 4, 8]} : () -> tensor<1x2x4x8xf8E4M3FN>
  %wide = "attn.pointwise"(%k) ({
  ^bb0(%element: f64):
    "attn.yield"(%element) : (f64) -> ()
  }) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x8xf8E4M3FN>) -> !x
  %kt = "attn.transpose"(%wide) {shape = [1, 2, 8, 4]} : (!x) -> tensor<1x2x8x4xf32>
  %s = "attn.matmul"(%x, %kt) {shape = [1, 2, 4, 4]} : (!x, tensor<1x2x8x4xf32>) -> tensor<1x2x4x4xf32>
  %p = "attn.softmax"(%s) {shape = [1, 2, 4, 4]} : (tensor<1x2x4x4xf32>) -> tensor<1x2x4x4xf32>
  %o = "attn.matmul"(%p, %x) {shape = [1, 2, 4, 8]} : (tensor<1x2x4x4xf32>, !x) -> !x
  "attn.output"(%o) {name = "o"} : (!x) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()
