// RUN: attncc opt %s --passes tile-flash,clean-up --target cuda:sm_80 --split-input-file | FileCheck %s
// RUN: attncc opt %s --passes tile-flash,clean-up --target cuda:sm_90a --split-input-file | FileCheck %s --check-prefix HOPPER

// A plan kernel reads the lengths and writes the totals. They are the forward's queue, and bound the combine kernel.
// CHECK-LABEL: module @decoding {
// CHECK-DAG: %[[LENGTHS:[0-9]+]] = "tile.tensor"({{.*}}name = "lengths"
// CHECK-DAG: %[[TOTALS:[0-9]+]] = "tile.tensor"({{.*}}written = true{{.*}} -> memref<3xi32>
// CHECK: "tile.gather"(%[[LENGTHS]],
// CHECK: "tile.store_scalar"(%{{[a-z0-9_]+}}, %[[TOTALS]],
// CHECK: name = "plan
// CHECK: %[[QUEUE:[0-9]+]] = "tile.tensor"({{.*}}written = true{{.*}} -> memref<3xi32>
// CHECK: "tile.grid"(%{{[a-z0-9_]+}}, %[[QUEUE]])
// CHECK: name = "forward{{.*}}split_kv = true{{.*}}work_list = true
// CHECK: %[[TOTALS:[0-9]+]] = "tile.tensor"({{.*}} -> memref<3xi32>
// CHECK: "tile.gather"(%[[TOTALS]], %c2_i32)
// CHECK: name = "combine
// CHECK-NOT: "tile.kernel"
module @decoding {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [2, 4, 1, 32]} : () -> tensor<2x4x1x32xbf16>
    %kv = "attn.tensor"() {name = "kv", shape = [2, 1, 2048, 32]} : () -> tensor<2x1x2048x32xbf16>
    %lengths = "attn.tensor"() {name = "lengths", shape = [2]} : () -> tensor<2xi32>
    %o = "attn.flash"(%q, %kv, %kv, %lengths) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv"]}
        : (tensor<2x4x1x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2xi32>) -> tensor<2x4x1x32xbf16>
    "attn.output"(%o) {name = "o"} : (tensor<2x4x1x32xbf16>) -> ()
  }) {io_dtype = "bf16", name = "g"} : () -> ()
}

// -----

// Packed queries may mix prefills with decodes. Two tilings share the sequences, and each has a plan of its own.
// CHECK-LABEL: module @mixed {
// CHECK: name = "plan
// CHECK: name = "forward{{.*}}least_rows = 65 :
// CHECK: name = "plan
// CHECK: name = "forward{{.*}}block_m = 64 :{{.*}}most_rows = 64 :

// On Hopper one tiling serves both, since its idle warpgroups skip the main loop.
// HOPPER-LABEL: module @mixed {
// HOPPER: name = "plan
// HOPPER: "tile.live_rows"
// HOPPER: "tile.matmul"
// HOPPER: name = "forward{{.*}}skips_idle_rows = true
// HOPPER: name = "combine
// HOPPER-NOT: "tile.kernel"
// HOPPER-LABEL: module @deterministic {
module @mixed {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [200, 4, 32]} : () -> tensor<200x4x32xbf16>
    %kv = "attn.tensor"() {name = "kv", shape = [2, 1, 2048, 32]} : () -> tensor<2x1x2048x32xbf16>
    %lengths = "attn.tensor"() {name = "lengths", shape = [2]} : () -> tensor<2xi32>
    %starts = "attn.tensor"() {name = "starts", shape = [3]} : () -> tensor<3xi32>
    %o = "attn.flash"(%q, %kv, %kv, %lengths, %starts) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv", "cu_seq_len_q"]}
        : (tensor<200x4x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2xi32>, tensor<3xi32>) -> tensor<200x4x32xbf16>
    "attn.output"(%o) {name = "o"} : (tensor<200x4x32xbf16>) -> ()
  }) {io_dtype = "bf16", name = "g"} : () -> ()
}

// -----

// A row's bits must not depend on its batch, so there is one tiling and no sequence is split.
// CHECK-LABEL: module @deterministic {
// CHECK: name = "plan
// CHECK: name = "forward{{.*}}split_kv = false{{.*}}work_list = true
// CHECK-NOT: "tile.kernel"
module @deterministic {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [200, 4, 32]} : () -> tensor<200x4x32xbf16>
    %kv = "attn.tensor"() {name = "kv", shape = [2, 1, 2048, 32]} : () -> tensor<2x1x2048x32xbf16>
    %lengths = "attn.tensor"() {name = "lengths", shape = [2]} : () -> tensor<2xi32>
    %starts = "attn.tensor"() {name = "starts", shape = [3]} : () -> tensor<3xi32>
    %o = "attn.flash"(%q, %kv, %kv, %lengths, %starts) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv", "cu_seq_len_q"], deterministic = true}
        : (tensor<200x4x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2x1x2048x32xbf16>, tensor<2xi32>, tensor<3xi32>) -> tensor<200x4x32xbf16>
    "attn.output"(%o) {name = "o"} : (tensor<200x4x32xbf16>) -> ()
  }) {io_dtype = "bf16", name = "g"} : () -> ()
}

// -----

// Decoding from a short cache is not worth a plan.
// CHECK-LABEL: module @short_cache {
// CHECK: "tile.grid"(%{{[a-z0-9_]+}}) (
// CHECK: name = "forward{{.*}}work_list = false
// CHECK-NOT: "tile.kernel"
module @short_cache {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [2, 4, 1, 32]} : () -> tensor<2x4x1x32xbf16>
    %kv = "attn.tensor"() {name = "kv", shape = [2, 1, 512, 32]} : () -> tensor<2x1x512x32xbf16>
    %lengths = "attn.tensor"() {name = "lengths", shape = [2]} : () -> tensor<2xi32>
    %o = "attn.flash"(%q, %kv, %kv, %lengths) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv"]}
        : (tensor<2x4x1x32xbf16>, tensor<2x1x512x32xbf16>, tensor<2x1x512x32xbf16>, tensor<2xi32>) -> tensor<2x4x1x32xbf16>
    "attn.output"(%o) {name = "o"} : (tensor<2x4x1x32xbf16>) -> ()
  }) {io_dtype = "bf16", name = "g"} : () -> ()
}
