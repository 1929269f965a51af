// RUN: attncc opt %s --passes tile-flash,clean-up --target cuda:sm_90a --split-input-file | FileCheck %s

// The inputs are measured, and then one of two kernels runs.
// CHECK-LABEL: module @both {
// CHECK: name = "measure0"
// CHECK: name = "check_range1"
// CHECK: "tile.grid"(%{{.*}}, %{{.*}}) (
// CHECK: "tile.matmul"({{.*}}xf8E4M3FN>)
// CHECK: %[[FAILED:[0-9]+]] = arith.xori
// CHECK: "tile.grid"(%{{.*}}, %[[FAILED]]) (
// CHECK: "tile.matmul"({{.*}}xf16>)
!x = tensor<1x1x256x128xf8E4M3FN>
module @both {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %t = math.tanh %s : f32
      "attn.yield"(%t) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f8e4m3", name = "g"} : () -> ()
}

// -----

// A step function can magnify any error, so there is nothing to measure.
// CHECK-LABEL: module @only_wide {
// CHECK-NOT: name = "measure
// CHECK: "tile.matmul"({{.*}}xf16>)
!x = tensor<1x1x256x128xf8E4M3FN>
module @only_wide {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 256, 128]} : () -> !x
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %t = math.floor %s : f32
      "attn.yield"(%t) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!x, !x, !x) -> !x
    "attn.output"(%o) {name = "o"} : (!x) -> ()
  }) {io_dtype = "f8e4m3", name = "g"} : () -> ()
}
