// RUN: attncc opt %s --split-input-file --target cuda:sm_80 --passes tile-flash,clean-up,assign-layouts | FileCheck %s

// A row that keeps its type is copied bit for bit, and only if its slot is in range. Lanes run along it, 8 columns each.
// CHECK: %[[ROWS:.*]] = "tile.load"{{.*}} -> tensor<8x32xbf16, "registers">
// CHECK: "tile.gather"
// CHECK: scf.if
// CHECK-NEXT: "tile.store"(%[[ROWS]],
// CHECK: lane = {{.}}[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
// CHECK-SAME: name = "append_kv0"
// CHECK-NOT: tile.kernel
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// The halves that RoPE pairs, and the columns that it leaves, are tensors of their own.
// CHECK-LABEL: // -----
// CHECK-DAG: "tile.tensor"{{.*}}name = "k"}{{.*}} -> memref<?x2x4xbf16>
// CHECK-DAG: "tile.tensor"{{.*}}name = "k"}{{.*}} -> memref<?x2x24xbf16>
// CHECK-NOT: tile.swap_pairs
// CHECK-COUNT-3: "tile.store"
// CHECK-NOT: "tile.store"
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %positions = "attn.tensor"() {name = "positions", shape = ["S"]} : () -> tensor<?xi32>
  %rotary_cos = "attn.tensor"() {name = "rotary_cos", shape = ["P", 4]} : () -> tensor<?x4xf32>
  %rotary_sin = "attn.tensor"() {name = "rotary_sin", shape = ["P", 4]} : () -> tensor<?x4xf32>
  %cache = "attn.append_kv"(%k, %slot_mapping, %positions, %rotary_cos, %rotary_sin) {inputs = ["k", "slot_mapping", "positions", "rotary_cos", "rotary_sin"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>, tensor<?xi32>, tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// Interleaved pairs stay in one tile, whose neighbouring columns change places in registers.
// CHECK-LABEL: // -----
// CHECK: "tile.swap_pairs"
// CHECK: "tile.store"
// CHECK-NOT: "tile.store"
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %positions = "attn.tensor"() {name = "positions", shape = ["S"]} : () -> tensor<?xi32>
  %rotary_cos = "attn.tensor"() {name = "rotary_cos", shape = ["P", 16]} : () -> tensor<?x16xf32>
  %rotary_sin = "attn.tensor"() {name = "rotary_sin", shape = ["P", 16]} : () -> tensor<?x16xf32>
  %cache = "attn.append_kv"(%k, %slot_mapping, %positions, %rotary_cos, %rotary_sin) {inputs = ["k", "slot_mapping", "positions", "rotary_cos", "rotary_sin"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"], rotary_interleaved = true} : (tensor<?x2x32xbf16>, tensor<?xi64>, tensor<?xi32>, tensor<?x16xf32>, tensor<?x16xf32>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// An fp8 cache saturates.
// CHECK-LABEL: // -----
// CHECK: arith.constant 4.480000e+02
// CHECK: %[[NARROW:.*]] = arith.truncf {{.*}} to tensor<8x32xf8E4M3FN, "registers">
// CHECK: "tile.store"(%[[NARROW]],
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %descale_k = "attn.tensor"() {name = "descale_k", shape = [], by_value = true} : () -> tensor<f32>
  %cache = "attn.append_kv"(%k, %slot_mapping, %descale_k) {inputs = ["k", "slot_mapping", "descale_k"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>, tensor<f32>) -> tensor<?x2x?x32xf8E4M3FN>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xf8E4M3FN>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()
