// RUN: attncc opt %s --passes options-into-regions,differentiate-scores,clean-up,narrow-types,tile-flash,clean-up | FileCheck %s

// The number of cores decides whether a dKdV step has a fifth matmul, or the dQ kernel has programs.
// CHECK: name = "renormalise1"
// CHECK: "tile.argument"() {kind = "processors"}
// CHECK-COUNT-4: "tile.matmul"
// CHECK-NEXT: scf.if
// CHECK: %[[OLD:[0-9]+]] = "tile.load"(%[[SUMS:[0-9]+]], {{.*}} {axes = [3, 2]}
// CHECK-NEXT: %[[NEW:[0-9]+]] = "tile.matmul"(%{{[0-9]+}}, %{{[0-9]+}}, %[[OLD]])
// CHECK-NEXT: "tile.store"(%[[NEW]], %[[SUMS]],
// CHECK: name = "backward_dkdv2"
// CHECK: "tile.argument"() {kind = "processors"}
// CHECK: "tile.grid"
// CHECK-COUNT-3: "tile.matmul"
// CHECK: name = "backward_dq3"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @one_pass {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [1, 1, 128, 32]} : () -> !x
    %k = "attn.tensor"() {name = "k", shape = [1, 1, 128, 32]} : () -> !x
    %v = "attn.tensor"() {name = "v", shape = [1, 1, 128, 32]} : () -> !x
    %d_o = "attn.tensor"() {name = "d_o", shape = [1, 1, 128, 32]} : () -> !x
    %o = "attn.tensor"() {name = "o", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq, %dk, %dv = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq", "dk", "dv"]}
        : (!x, !x, !x, !x, !x, !lse) -> (!x, !x, !x)
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
    "attn.output"(%dk) {name = "dk"} : (!x) -> ()
    "attn.output"(%dv) {name = "dv"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
