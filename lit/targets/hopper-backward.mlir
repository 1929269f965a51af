// RUN: attncc opt %s --passes options-into-regions,clean-up,simplify-scores,clean-up,differentiate-scores,clean-up,narrow-types,tile-flash,clean-up --target cuda:sm_90a > %t.tile
// RUN: FileCheck %s --check-prefix TILE < %t.tile
// RUN: attncc opt %t.tile --passes assign-layouts,allocate-pipelines,pipeline-matmuls --target cuda:sm_90a | FileCheck %s --check-prefix SCHEDULED
// RUN: sed 's/, unordered = true//' %s | attncc opt - --passes options-into-regions,clean-up,simplify-scores,clean-up,differentiate-scores,clean-up,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-matmuls,specialise-warps --target cuda:sm_90a | FileCheck %s --check-prefix ORDERED
// RUN: not attncc opt %t.tile --passes assign-layouts --target cuda:sm_80 2>&1 | FileCheck %s --check-prefix AMPERE

// The first kernel clears the dQ accumulator, the dKdV kernel adds to it, and the last rounds it.
// TILE: %[[CLEARED:[0-9]+]] = "tile.tensor"({{.*}}fragment_order = true, written = true}
// TILE: "tile.store"(%{{[0-9]+}}, %[[CLEARED]],
// TILE: name = "preprocess0"
// TILE: %[[SUMS:[0-9]+]] = "tile.tensor"({{.*}}fragment_order = true, written = true}
// TILE: scf.for
// TILE: %[[DQ:[0-9]+]] = "tile.matmul"(%[[DS:[0-9]+]], %{{[0-9]+}}) {transposed_lhs = true}
// TILE-NEXT: "tile.matmul"(%[[DS]],
// TILE: "tile.atomic_add"(%[[DQ]], %[[SUMS]],
// TILE: name = "backward_dkdv2", tiling = {atomic_dq = true
// TILE-NOT: "tile.matmul"
// TILE: name = "finish_dq3"
// TILE-NOT: "tile.kernel"

// The bias is copied as it is and loaded transposed. Its release, LSE's and delta's share the fence of dS. dV's matmul
// hides the wait for the other warpgroup's dS, and dK's hides the staging of dQ.
// SCHEDULED: "sched.load_shared"({{.*}}) {transposed = true} : (tensor<64x128xbf16, "shared{{[0-9]}}">) -> tensor<128x64xbf16, "registers">
// SCHEDULED: %[[DS:[0-9]+]] = "sched.share_rows"
// SCHEDULED-COUNT-3: "sched.release"({{.*}}) {fenced = true}
// SCHEDULED: "sched.start_matmul"
// SCHEDULED-NEXT: %[[STARTED:[0-9]+]] = "sched.start_matmul"(%[[DS]], {{.*}}) {transposed_lhs = true} {{.*}} -> tensor<64x128xf32, "dq">
// SCHEDULED-NEXT: "sched.start_matmul"
// SCHEDULED: %[[DQ:[0-9]+]] = "sched.wait_matmul"(%[[STARTED]]) {pending = 1 : i64}
// SCHEDULED: "tile.atomic_add"(%[[DQ]],
// SCHEDULED-NEXT: "sched.wait_matmul"({{.*}}) {pending = 0 : i64}
// SCHEDULED: dq = {across = 2 : i64, down = 1 : i64, space = "dq"}

// In order, the producer takes the turns and writes dQ, so the consumers never wait for another program.
// ORDERED: "tile.await_turn"
// ORDERED-NEXT: "sched.write_dq"
// ORDERED-NEXT: "tile.pass_turn"
// ORDERED: "tile.end_turns"
// ORDERED-NOT: _turn
// ORDERED: "tile.atomic_add"
// ORDERED-NOT: _turn
// ORDERED: ordered_dq = true

// AMPERE: tile.matmul: cuda:sm_80 has no dQ MMA for this tiling
!x = tensor<1x1x512x128xbf16>
!lse = tensor<1x1x512xf32>
!bias = tensor<512x512xbf16>
"attn.graph"() ({
  %q = "attn.tensor"() {aligned = true, name = "q", shape = [1, 1, 512, 128]} : () -> !x
  %k = "attn.tensor"() {aligned = true, name = "k", shape = [1, 1, 512, 128]} : () -> !x
  %v = "attn.tensor"() {aligned = true, name = "v", shape = [1, 1, 512, 128]} : () -> !x
  %d_o = "attn.tensor"() {aligned = true, name = "d_o", shape = [1, 1, 512, 128]} : () -> !x
  %o = "attn.tensor"() {aligned = true, name = "o", shape = [1, 1, 512, 128]} : () -> !x
  %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 512]} : () -> !lse
  %bias = "attn.tensor"() {aligned = true, name = "bias", shape = [512, 512]} : () -> !bias
  %dq, %dk, %dv = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse, %bias) ({}, {})
      {inputs = ["d_o", "o", "lse", "bias"], outputs = ["dq", "dk", "dv"], unordered = true}
      : (!x, !x, !x, !x, !x, !lse, !bias) -> (!x, !x, !x)
  "attn.output"(%dq) {aligned = true, name = "dq"} : (!x) -> ()
  "attn.output"(%dk) {aligned = true, name = "dk"} : (!x) -> ()
  "attn.output"(%dv) {aligned = true, name = "dv"} : (!x) -> ()
}) {io_dtype = "bf16", name = "g"} : () -> ()
