// RUN: not attncc opt %s --passes tile-flash --target cuda:sm_80 --split-input-file | FileCheck %s

// P goes from one matmul to the next within a step, and the graph is gone.
// CHECK-LABEL: module @online_softmax {
// CHECK: "tile.grid"
// CHECK: %[[Q:[a-z0-9_-]+]] = "tile.load"
// CHECK: scf.for
// CHECK: %[[K:[a-z0-9_-]+]] = "tile.load"
// CHECK: "tile.matmul"(%[[Q]], %[[K]]) {transposed = true}
// CHECK: "tile.reduce"({{.*}}) {kind = "max"}
// CHECK: %[[P:[a-z0-9_-]+]] = math.exp2 {{.*}} : tensor<{{[0-9]+x[0-9][0-9]+}}xf32>
// CHECK: "tile.reduce"(%[[P]]) {kind = "sum"}
// CHECK: %[[V:[a-z0-9_-]+]] = "tile.load"
// CHECK: %[[NARROW:[a-z0-9_-]+]] = arith.truncf %[[P]]
// CHECK: %[[O:[a-z0-9_-]+]] = "tile.matmul"(%[[NARROW]], %[[V]],
// CHECK-NEXT: scf.yield {{.*}}, %[[O]] :
// CHECK: "tile.store"
// CHECK-NOT: "{{(attn.graph|tile.kernel)}}"
module @online_softmax {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Keys that fill their tiles need no mask.
// CHECK-LABEL: module @whole_tiles {
// CHECK: scf.for
// CHECK-NOT: arith.cmpi
// CHECK: scf.yield
module @whole_tiles {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Keys past the end are hidden, in the last tile only.
// CHECK-LABEL: module @ragged {
// CHECK: %[[KEYS:[a-z0-9_-]+]] = "tile.argument"() {kind = "dim", name = "S"}
// CHECK: scf.for
// CHECK: arith.cmpi sle, {{.*}}, %[[KEYS]] : i32
// CHECK: scf.if
// CHECK: arith.cmpi slt, {{.*}} : tensor<1x{{[0-9]+}}xi32>
// CHECK: arith.constant 0xFF800000
module @ragged {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 2, "S", 32]} : () -> tensor<1x2x?x32xf16>
    %o = "attn.flash"(%x, %kv, %kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x?x32xf16>, tensor<1x2x?x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// The mask runs only where `is_full` is false.
// CHECK-LABEL: module @covered {
// CHECK: scf.for
// CHECK: %[[COVERED:[a-z0-9_-]+]] = arith.cmpi ule, {{.*}} : i32
// CHECK: %[[PARTIAL:[a-z0-9_-]+]] = arith.xori %[[COVERED]]
// CHECK: scf.if %[[PARTIAL]]
// CHECK: arith.cmpi sle, {{.*}} : tensor<
module @covered {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %i : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {
    ^bb0(%b: i32, %h: i32, %i0: i32, %i1: i32, %j0: i32, %j1: i32):
      %all = arith.cmpi ule, %j1, %i0 : i32
      "attn.yield"(%all) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}) {outputs = ["o"], banded = true}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @key_range {
// CHECK: %[[STOP:[a-z0-9_-]+]] = arith.muli %[[LAST:[0-9]+]], %[[LAST]]
// CHECK: arith.minsi %[[STOP]],
// CHECK: scf.for
module @key_range {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %i : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i0: i32, %i1: i32):
      %stop = arith.muli %i1, %i1 : i32
      "attn.yield"(%i0, %stop) : (i32, i32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], banded = true}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// What depends on the query alone, or the key alone, keeps a side of 1.
// CHECK-LABEL: module @shapes {
// CHECK: arith.sitofp {{.*}} to tensor<{{[0-9]+}}x1xf32>
// CHECK-NEXT: arith.sitofp {{.*}} to tensor<1x{{[0-9]+}}xf32>
module @shapes {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %row = arith.sitofp %i : i32 to f32
      %key = arith.sitofp %j : i32 to f32
      %r = math.fma %s, %row, %key : f32
      "attn.yield"(%r) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A read at i and j is a tile load.
// CHECK-LABEL: module @box {
// CHECK: %[[T:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "t"
// CHECK: "tile.load"(%[[T]], {{.*}}) {axes = [0, 1]}
module @box {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %t = "attn.tensor"() {name = "t", shape = [256, 256]} : () -> tensor<256x256xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %r = "attn.read"(%t, %i, %j) : (tensor<256x256xf32>, i32, i32) -> f32
      "attn.yield"(%r) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Unless the tensor is too short, so that indices must be clamped.
// CHECK-LABEL: module @gather {
// CHECK: %[[T:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "t"
// CHECK: arith.constant 8 : i32
// CHECK: "tile.gather"(%[[T]],
module @gather {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %t = "attn.tensor"() {name = "t", shape = [9, 9]} : () -> tensor<9x9xf32>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      %r = "attn.read"(%t, %i, %j) : (tensor<9x9xf32>, i32, i32) -> f32
      "attn.yield"(%r) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A long non-band mask gets block-sparse indices first.
// CHECK-LABEL: module @tile_lists {
// CHECK: "tile.reduce_all"
// CHECK: "tile.store_scalar"
// CHECK: name = "classify0"
// CHECK: "tile.store_scalar"
// CHECK: name = "list1"
// CHECK: %[[LISTS:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) : ({{.*}}) -> memref<{{.*}}xi32>
// CHECK: %[[COUNT:[a-z0-9_-]+]] = "tile.gather"(%[[LISTS]],
// CHECK: scf.for {{.*}} to %[[COUNT]]
// CHECK: "tile.gather"(%[[LISTS]],
// CHECK: name = "forward2"
module @tile_lists {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 1024, 32]} : () -> tensor<1x2x1024x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %i : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x1024x32xf16>, tensor<1x2x1024x32xf16>, tensor<1x2x1024x32xf16>) -> tensor<1x2x1024x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x1024x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: module @no_lists_for_a_band {
// CHECK-NOT: "tile.store_scalar"
// CHECK: name = "forward0"
module @no_lists_for_a_band {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 1024, 32]} : () -> tensor<1x2x1024x32xf16>
    %o = "attn.flash"(%x, %x, %x) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %i : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], banded = true}
        : (tensor<1x2x1024x32xf16>, tensor<1x2x1024x32xf16>, tensor<1x2x1024x32xf16>) -> tensor<1x2x1024x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x1024x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Split-KV stores partial results in the workspace, and a combine kernel writes o. A single split writes it itself.
// CHECK-LABEL: module @split_keys {
// CHECK: %[[O:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "o"
// CHECK: "tile.workspace"
// CHECK: scf.if
// CHECK: "tile.store"(%{{[0-9]+}}, %[[O]],
// CHECK: name = "forward0", {{.*}}split_kv = true
// CHECK: %[[O:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "o"
// CHECK: "tile.store"(%{{[0-9]+}}, %[[O]],
// CHECK: name = "combine1"
module @split_keys {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 1, 32]} : () -> tensor<1x2x1x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 2, 4096, 32]} : () -> tensor<1x2x4096x32xf16>
    %o = "attn.flash"(%x, %kv, %kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x2x1x32xf16>, tensor<1x2x4096x32xf16>, tensor<1x2x4096x32xf16>) -> tensor<1x2x1x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x1x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A row's bits must not depend on the lengths, so nothing is split or packed.
// CHECK-LABEL: module @deterministic {
// CHECK: pack_gqa = false, {{.*}}split_kv = false
// CHECK-NOT: "tile.kernel"
module @deterministic {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 4, 1, 32]} : () -> tensor<1x4x1x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 1, 4096, 32]} : () -> tensor<1x1x4096x32xf16>
    %o = "attn.flash"(%x, %kv, %kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], deterministic = true}
        : (tensor<1x4x1x32xf16>, tensor<1x1x4096x32xf16>, tensor<1x1x4096x32xf16>) -> tensor<1x4x1x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x4x1x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Pack GQA: four query heads share a tile, through a view in which no two rows are neighbours.
// CHECK-LABEL: module @packed_heads {
// CHECK: %[[X:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "x"
// CHECK: %[[VIEW:[a-z0-9_-]+]] = "tile.view"(%[[X]])
// CHECK: contig_rows = 1 :
// CHECK: "tile.load"(%[[VIEW]],
// CHECK: pack_gqa = true
module @packed_heads {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 4, 2, 32]} : () -> tensor<1x4x2x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 1, 64, 32]} : () -> tensor<1x1x64x32xf16>
    %o = "attn.flash"(%x, %kv, %kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x4x2x32xf16>, tensor<1x1x64x32xf16>, tensor<1x1x64x32xf16>) -> tensor<1x4x2x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x4x2x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Heads with different masks are packed too: each row has its own head.
// CHECK-LABEL: module @heads_that_disagree {
// CHECK: arith.cmpi sle, {{.*}} : tensor<{{[0-9]+}}x{{[0-9]+}}xi32>
// CHECK: pack_gqa = true
module @heads_that_disagree {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 4, 2, 32]} : () -> tensor<1x4x2x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 1, 64, 32]} : () -> tensor<1x1x64x32xf16>
    %o = "attn.flash"(%x, %kv, %kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %keep = arith.cmpi sle, %j, %h : i32
      "attn.yield"(%keep) : (i1) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
        : (tensor<1x4x2x32xf16>, tensor<1x1x64x32xf16>, tensor<1x1x64x32xf16>) -> tensor<1x4x2x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x4x2x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// Keys come through a view that ends at the length, since the padding may hold NaN.
// CHECK-LABEL: module @lengths {
// CHECK: %[[KV:[a-z0-9_-]+]] = "tile.tensor"({{.*}}) {name = "kv"
// CHECK: %[[VIEW:[a-z0-9_-]+]] = "tile.view"(%[[KV]])
// CHECK-NEXT: ^bb0(%{{arg[0-9]+}}: i32, %[[LENGTH:arg[0-9]+]]: i32, %{{arg[0-9]+}}: i32, %[[ROW:arg[0-9]+]]: i32, %{{arg[0-9]+}}: i32):
// CHECK: %[[LEFT:[a-z0-9_-]+]] = arith.subi %[[LENGTH]], %[[ROW]]
// CHECK: "tile.yield"(%[[LEFT]],
// CHECK: "tile.load"(%[[VIEW]],
module @lengths {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %seq_len_kv = "attn.tensor"() {name = "seq_len_kv", shape = [1]} : () -> tensor<1xi32>
    %o = "attn.flash"(%x, %kv, %kv, %seq_len_kv) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv"]}
        : (tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1x2x256x32xf16>, tensor<1xi32>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// A page's number is clamped to the pool of 10, and its 16 rows are one run.
// CHECK-LABEL: module @pages {
// CHECK: "tile.view"
// CHECK: %[[READ:[a-z0-9_-]+]] = "tile.gather"
// CHECK: %[[BELOW:[a-z0-9_-]+]] = arith.minsi %[[READ]], %c9_i32
// CHECK: %[[PAGE:[a-z0-9_-]+]] = arith.maxsi %[[BELOW]], %c0_i32
// CHECK: "tile.yield"(%{{[0-9]+}}, %[[PAGE]],
// CHECK-NEXT: contig_rows = 16 :
module @pages {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, 256, 32]} : () -> tensor<1x2x256x32xf16>
    %kv = "attn.tensor"() {name = "kv", shape = [10, 2, 16, 32]} : () -> tensor<10x2x16x32xf16>
    %seq_len_kv = "attn.tensor"() {name = "seq_len_kv", shape = [1]} : () -> tensor<1xi32>
    %page_table_k = "attn.tensor"() {name = "page_table_k", shape = [1, 4]} : () -> tensor<1x4xi32>
    %page_table_v = "attn.tensor"() {name = "page_table_v", shape = [1, 4]} : () -> tensor<1x4xi32>
    %o = "attn.flash"(%x, %kv, %kv, %seq_len_kv, %page_table_k, %page_table_v) ({
    ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
      "attn.yield"(%s) : (f32) -> ()
    }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], inputs = ["seq_len_kv", "page_table_k", "page_table_v"]}
        : (tensor<1x2x256x32xf16>, tensor<10x2x16x32xf16>, tensor<10x2x16x32xf16>, tensor<1xi32>, tensor<1x4xi32>, tensor<1x4xi32>) -> tensor<1x2x256x32xf16>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x256x32xf16>) -> ()
  }) {io_dtype = "f16", name = "g"} : () -> ()
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.sdpa: still has options; run options-into-regions before tile-flash
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: attn.flash: has wide hooks; run narrow-types first
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i64, %h: i64, %i: i64, %j: i64):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]}
      : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>) -> tensor<1x2x?x8xf32>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: q, k and v have type f64; cuda:sm_80 takes
"attn.graph"() ({
  %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf64>
  %o = "attn.flash"(%x, %x, %x) ({
  ^bb0(%s: f64, %b: i32, %h: i32, %i: i32, %j: i32):
    "attn.yield"(%s) : (f64) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"], compute_dtype = "f64"}
      : (tensor<1x2x?x8xf64>, tensor<1x2x?x8xf64>, tensor<1x2x?x8xf64>) -> tensor<1x2x?x8xf64>
  "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf64>) -> ()
}) {io_dtype = "f64", name = "g"} : () -> ()
