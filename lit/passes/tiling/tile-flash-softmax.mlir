// RUN: attncc opt %s --passes tile-flash,clean-up --target cuda:sm_90a --split-input-file | FileCheck %s

// A step computes the row max only if its speculative row sums are too large, or if the step before forces it.
// CHECK-LABEL: module @speculative {
// CHECK: scf.for
// CHECK: %[[TRY:[0-9]+]]:3 = scf.if %arg
// CHECK-NOT: kind = "max"
// CHECK: math.exp2
// CHECK-NOT: kind = "max"
// CHECK: "tile.any"({{.*}}) : (tensor<128x8xi1>)
// CHECK-NOT: kind = "max"
// CHECK: %[[STEP:[0-9]+]]:6 = scf.if %[[TRY]]#2
// CHECK-NEXT: "tile.reduce"({{.*}}) {kind = "max"}
// CHECK: %[[O:[0-9]+]] = scf.if %[[STEP]]#4
// CHECK: "tile.matmul"(%[[STEP]]#0, %{{[0-9]+}}, %[[O]])
!x = tensor<1x1x256x128xf16>
module @speculative {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A special function hides the row max's latency, so every step computes it.
// O is rescaled only if some row max has grown far, and the partial row sums are added up after the loop.
// CHECK-LABEL: module @conditional_rescale {
// CHECK: scf.for
// CHECK: "tile.reduce"({{.*}}) {kind = "max"}
// CHECK: %[[MOVED:[0-9]+]] = "tile.any"
// CHECK: "tile.reduce"({{.*}}) {kind = "sum"} : (tensor<128x128xf32>) -> tensor<128x8xf32>
// CHECK: %[[O:[0-9]+]] = scf.if %[[MOVED]]
// CHECK: arith.mulf
// CHECK: "tile.matmul"(%{{[0-9]+}}, %{{[0-9]+}}, %[[O]])
// CHECK: "tile.reduce"({{.*}}) {kind = "sum"} : (tensor<128x8xf32>) -> tensor<128x1xf32>
// CHECK: late_pv_wait = true, {{.*}}speculative_softmax = false
!x = tensor<1x1x256x128xf16>
module @conditional_rescale {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %t = math.exp %s : f32
      "attn.yield"(%t) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Under a tight softcap, only a row's first visible tile computes a row max, and nothing is rescaled.
// CHECK-LABEL: module @tight_cap {
// CHECK: scf.for {{.*}}, %[[O:arg[0-9]+]] = %{{[0-9]+}}) ->
// CHECK: %[[UNSET:[0-9]+]] = "tile.any"
// CHECK-NEXT: scf.if %[[UNSET]]
// CHECK-NEXT: "tile.reduce"({{.*}}) {kind = "max"}
// CHECK-NOT: "tile.any"
// CHECK: "tile.matmul"(%{{[0-9]+}}, %{{[0-9]+}}, %[[O]])
!x = tensor<1x1x256x128xf16>
module @tight_cap {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %t = math.tanh %s : f32
      "attn.yield"(%t) : (f32) -> ()
    }, {}, {}, {}, {}, {
    ^bb0(%b: i32, %h: i32):
      %cap = arith.constant 0.8 : f32
      "attn.yield"(%cap) : (f32) -> ()
    }, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The exact row max is an output, so every step updates it.
// CHECK-LABEL: module @true_maximum {
// CHECK: scf.for
// CHECK-NOT: scf.if
// CHECK: %[[O:[0-9]+]] = arith.mulf %arg{{[0-9]+}}, %{{[0-9]+}} : tensor<128x128xf32>
// CHECK: "tile.matmul"(%{{[0-9]+}}, %{{[0-9]+}}, %[[O]])
!x = tensor<1x1x256x128xf16>
module @true_maximum {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o, %m = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %t = math.tanh %s : f32
      "attn.yield"(%t) : (f32) -> ()
    }, {}, {}, {}, {}, {
    ^bb0(%b: i32, %h: i32):
      %cap = arith.constant 0.8 : f32
      "attn.yield"(%cap) : (f32) -> ()
    }, {}, {}, {}, {}) {outputs = ["o", "max"]} : (!x, !x, !x) -> (!x, tensor<1x1x256xf32>)
    "attn.output"(%o) {name = "o"} : (!x) -> ()
    "attn.output"(%m) {name = "m"} : (tensor<1x1x256xf32>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
