// RUN: attncc opt %s --passes options-into-regions,differentiate-scores,clean-up,narrow-types,tile-flash,clean-up --target cuda:sm_80 --split-input-file | FileCheck %s

// The LSE and delta, and again for heads with a large lse. Then the dKdV kernel, then the dQ kernel.
// Each step uses again the tiles that it loaded.
// CHECK-LABEL: module @four_kernels {
// CHECK-NOT: "tile.matmul"
// CHECK: name = "preprocess0"
// CHECK: %[[FLAG:[0-9]+]] = "tile.gather"
// CHECK: %[[IS_LARGE:[0-9]+]] = arith.cmpi ne, %[[FLAG]],
// CHECK: %[[STOP:[0-9]+]] = arith.select %[[IS_LARGE]],
// CHECK: scf.for %{{.*}} to %[[STOP]]
// CHECK: "tile.matmul"
// CHECK: name = "renormalise1"
// CHECK: %[[DV:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "dv", written = true}
// CHECK: %[[DK:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "dk", written = true}
// CHECK: scf.for
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[Q:[0-9]+]]) {transposed = true}
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[DO:[0-9]+]]) {transposed = true}
// CHECK: %[[NEXT_DV:[a-z0-9_-]+]] = "tile.matmul"(%{{[0-9]+}}, %[[DO]],
// CHECK: %[[NEXT_DK:[a-z0-9_-]+]] = "tile.matmul"(%{{[0-9]+}}, %[[Q]],
// CHECK-NEXT: scf.yield %[[NEXT_DV]], %[[NEXT_DK]] :
// CHECK: "tile.store"(%{{[0-9]+}}, %[[DV]],
// CHECK: "tile.store"(%{{[0-9]+}}, %[[DK]],
// CHECK: name = "backward_dkdv2", tiling = {atomic_dq = false, {{.*}}dkdv = true
// CHECK: %[[DQ:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "dq", written = true}
// CHECK: scf.for
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[K:[0-9]+]]) {transposed = true}
// CHECK: %[[NEXT_DQ:[a-z0-9_-]+]] = "tile.matmul"(%{{[0-9]+}}, %[[K]],
// CHECK-NEXT: scf.yield %[[NEXT_DQ]] :
// CHECK: "tile.store"(%{{[0-9]+}}, %[[DQ]],
// CHECK: name = "backward_dq3", tiling = {atomic_dq = false, {{.*}}dkdv = false
// CHECK-NOT: "{{(attn.graph|tile.kernel)}}"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @four_kernels {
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

// -----

// There is no dKdV kernel.
// CHECK-LABEL: module @only_dq {
// CHECK: name = "preprocess0"
// CHECK: name = "backward_dq2"
// CHECK-NOT: "tile.kernel"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @only_dq {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [1, 1, 128, 32]} : () -> !x
    %k = "attn.tensor"() {name = "k", shape = [1, 1, 128, 32]} : () -> !x
    %v = "attn.tensor"() {name = "v", shape = [1, 1, 128, 32]} : () -> !x
    %d_o = "attn.tensor"() {name = "d_o", shape = [1, 1, 128, 32]} : () -> !x
    %o = "attn.tensor"() {name = "o", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// It needs P alone: two matmuls a step, and no dQ kernel.
// CHECK-LABEL: module @only_dv {
// CHECK: name = "renormalise1"
// CHECK-COUNT-2: "tile.matmul"
// CHECK-NOT: "tile.matmul"
// CHECK: name = "backward_dkdv2"
// CHECK-NOT: "tile.kernel"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @only_dv {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [1, 1, 128, 32]} : () -> !x
    %k = "attn.tensor"() {name = "k", shape = [1, 1, 128, 32]} : () -> !x
    %v = "attn.tensor"() {name = "v", shape = [1, 1, 128, 32]} : () -> !x
    %d_o = "attn.tensor"() {name = "d_o", shape = [1, 1, 128, 32]} : () -> !x
    %o = "attn.tensor"() {name = "o", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dv = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dv"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dv) {name = "dv"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The workspace is cleared. The terms are measured, added as integers, and converted.
// CHECK-LABEL: module @dbias {
// CHECK: name = "preprocess0"
// CHECK: name = "clear{{[0-9]+}}"
// CHECK: %[[LARGEST:[a-z0-9_-]+]] = "tile.tensor"({{.*}} -> memref<128x128xi32>
// CHECK: "tile.scatter"(%{{[0-9]+}}, %[[LARGEST]], {{.*}} {kind = "max"}
// CHECK: name = "backward_dq{{[0-9]+}}"
// CHECK: %[[SUMS:[a-z0-9_-]+]] = "tile.tensor"({{.*}} -> memref<128x128xi64>
// CHECK: scf.for
// CHECK: "tile.scatter"(%{{[0-9]+}}, %[[SUMS]], {{.*}} {kind = "sum"}
// CHECK: name = "backward_reads{{[0-9]+}}"
// CHECK: %[[DBIAS:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "dbias", written = true}
// CHECK: "tile.store"(%{{[0-9]+}}, %[[DBIAS]],
// CHECK: name = "convert{{[0-9]+}}"
// CHECK-NOT: "tile.kernel"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @dbias {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [1, 1, 128, 32]} : () -> !x
    %k = "attn.tensor"() {name = "k", shape = [1, 1, 128, 32]} : () -> !x
    %v = "attn.tensor"() {name = "v", shape = [1, 1, 128, 32]} : () -> !x
    %d_o = "attn.tensor"() {name = "d_o", shape = [1, 1, 128, 32]} : () -> !x
    %o = "attn.tensor"() {name = "o", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %bias = "attn.tensor"() {name = "bias", shape = [128, 128]} : () -> tensor<128x128xf32>
    %dbias = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse, %bias) ({}, {}) {inputs = ["d_o", "o", "lse", "bias"], outputs = ["dbias"]}
        : (!x, !x, !x, !x, !x, !lse, tensor<128x128xf32>) -> tensor<128x128xf32>
    "attn.output"(%dbias) {name = "dbias"} : (tensor<128x128xf32>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A bias for each key is linear, so the dQ kernel sums its gradient exactly, with no further pass.
// CHECK-LABEL: module @dbias_by_key {
// CHECK: name = "clear{{[0-9]+}}"
// CHECK-NOT: kind = "max"}
// CHECK: "tile.scatter"({{.*}} {kind = "exact_sum"} : (tensor<{{[0-9x]+}}xf32>, memref<{{.*}}x1x128x13xi64>,
// CHECK: name = "backward_dq{{[0-9]+}}"
// CHECK-NOT: "tile.scatter"
// CHECK: name = "convert{{[0-9]+}}"
// CHECK-NOT: "tile.kernel"
!x = tensor<1x1x128x32xf16>
!lse = tensor<1x1x128xf32>
module @dbias_by_key {
  "attn.graph"() ({
    %q = "attn.tensor"() {name = "q", shape = [1, 1, 128, 32]} : () -> !x
    %k = "attn.tensor"() {name = "k", shape = [1, 1, 128, 32]} : () -> !x
    %v = "attn.tensor"() {name = "v", shape = [1, 1, 128, 32]} : () -> !x
    %d_o = "attn.tensor"() {name = "d_o", shape = [1, 1, 128, 32]} : () -> !x
    %o = "attn.tensor"() {name = "o", shape = [1, 1, 128, 32]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %bias = "attn.tensor"() {name = "bias", shape = [1, 128]} : () -> tensor<1x128xf32>
    %dbias = "attn.sdpa_backward"(%q, %k, %v, %d_o, %o, %lse, %bias) ({}, {}) {inputs = ["d_o", "o", "lse", "bias"], outputs = ["dbias"]}
        : (!x, !x, !x, !x, !x, !lse, tensor<1x128xf32>) -> tensor<1x128xf32>
    "attn.output"(%dbias) {name = "dbias"} : (tensor<1x128xf32>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Above a head of 256, an inner loop sums S over chunks of both operands.
// CHECK-LABEL: module @wide_heads {
// CHECK: name = "renormalise1"
// CHECK: scf.for
// CHECK: scf.for
// CHECK: %[[Q:[a-z0-9_-]+]] = "tile.load"({{.*}} -> tensor<64x128xf16>
// CHECK: %[[K:[a-z0-9_-]+]] = "tile.load"({{.*}} -> tensor<32x128xf16>
// CHECK-NEXT: %[[S:[a-z0-9_-]+]] = "tile.matmul"(%[[Q]], %[[K]], %{{.*}}) {transposed = true}
// CHECK-NEXT: scf.yield %[[S]] :
// CHECK: name = "backward_dq2", tiling = {{.*}}block_d = 128
!x = tensor<1x1x128x512xf16>
!lse = tensor<1x1x128xf32>
module @wide_heads {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 1, 128, 512]} : () -> !x
    %lse = "attn.tensor"() {name = "lse", shape = [1, 1, 128]} : () -> !lse
    %dq = "attn.sdpa_backward"(%x, %x, %x, %x, %x, %lse) ({}, {}) {inputs = ["d_o", "o", "lse"], outputs = ["dq"]}
        : (!x, !x, !x, !x, !x, !lse) -> !x
    "attn.output"(%dq) {name = "dq"} : (!x) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}
