// Tiles of 8 rows fit one panel on every instruction set, so these checks hold on any host.
// RUN: not attncc opt %s --passes vectorize --split-input-file | FileCheck %s

// CHECK: %[[N:.*]] = "tile.argument"() {kind = "dim"
// CHECK: "launch.buffer"() {name = "x", written = true}
// CHECK: "launch.shape"(%[[N]],
// CHECK: hal.interface.workgroup.id[0]
// CHECK-NOT: tile.grid
// CHECK-LABEL: name = "program_is_a_workgroup"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):

  }) : (i32) -> ()
}) {name = "program_is_a_workgroup"} : () -> ()

// -----

// CHECK: %[[B:.*]] = memref.alloc() {{.*}}memref<80xf32, #iree_codegen.workgroup_local>
// CHECK-NEXT: memref.extract_aligned_pointer_as_index %[[B]]
// CHECK: %[[SUMS:.*]] = scf.for {{.*}} iter_args(%[[SUM:.*]] = %{{.*}}) -> (vector<8xf32>)
// CHECK: %[[A:.*]] = vector.load %[[B]]
// CHECK-NEXT: %[[P:.*]] = math.exp2 %[[A]] : vector<8xf32>
// CHECK: vector.store %[[P]], %[[B]]
// CHECK-NEXT: arith.addf %[[SUM]], %[[P]]
// CHECK: vector.store %[[SUMS]]
// CHECK-LABEL: name = "sweep_stores_and_sums_columns"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %c = "scratch.buffer"() : () -> memref<8x1xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    %p = math.exp2 %a : tensor<8x8xf32>
    %sum = "tile.reduce"(%p) {kind = "sum"} : (tensor<8x8xf32>) -> tensor<8x1xf32>
    "scratch.write"(%p, %sum, %b, %c) : (tensor<8x8xf32>, tensor<8x1xf32>, memref<8x8xf32>, memref<8x1xf32>) -> ()
  }) : (i32) -> ()
}) {name = "sweep_stores_and_sums_columns"} : () -> ()

// -----

// CHECK: %[[ROOT:.*]] = math.sqrt
// CHECK: scf.for
// CHECK: arith.mulf %{{.*}}, %[[ROOT]]
// CHECK-LABEL: name = "what_a_row_shares_is_computed_once"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %c = "scratch.buffer"() : () -> memref<8x1xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    %m = "scratch.read"(%c) : (memref<8x1xf32>) -> tensor<8x1xf32>
    %root = math.sqrt %m : tensor<8x1xf32>
    %wide = "tile.broadcast"(%root) : (tensor<8x1xf32>) -> tensor<8x8xf32>
    %p = arith.mulf %a, %wide : tensor<8x8xf32>
    "scratch.write"(%p, %b) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  }) : (i32) -> ()
}) {name = "what_a_row_shares_is_computed_once"} : () -> ()

// -----

// CHECK: %[[J:.*]] = arith.sitofp %{{.*}} : i32 to f32
// CHECK-NEXT: vector.broadcast %[[J]] : f32 to vector<8xf32>
// CHECK-LABEL: name = "what_a_column_shares_is_a_scalar"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %j = "tile.iota"() {axis = 1} : () -> tensor<1x8xi32>
    %real = arith.sitofp %j : tensor<1x8xi32> to tensor<1x8xf32>
    %wide = "tile.broadcast"(%real) : (tensor<1x8xf32>) -> tensor<8x8xf32>
    "scratch.write"(%wide, %b) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  }) : (i32) -> ()
}) {name = "what_a_column_shares_is_a_scalar"} : () -> ()

// -----

// CHECK: %[[X:.*]] = "launch.buffer"
// CHECK: scf.for {{.*}} iter_args(
// CHECK: %[[LHS:.*]] = vector.load {{.*}}workgroup_local>, vector<8xf32>
// CHECK: %[[BYTES:.*]] = vector.load %[[X]]{{.*}} vector<4xi8>
// CHECK-NEXT: %[[K:.*]] = llvm.bitcast %[[BYTES]] : vector<4xi8> to f32
// CHECK-NEXT: %[[RHS:.*]] = vector.broadcast %[[K]]
// CHECK-NEXT: math.fma %[[LHS]], %[[RHS]]
// CHECK-NOT: memref.prefetch
// CHECK-LABEL: name = "matmul_broadcasts_scalars_of_the_tensor"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %c = "scratch.buffer"() : () -> memref<8x8xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "scratch.write"(%s, %c) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  }) : (i32) -> ()
}) {name = "matmul_broadcasts_scalars_of_the_tensor"} : () -> ()

// -----

// CHECK: %[[X:.*]] = "launch.buffer"
// CHECK: memref.prefetch %[[X]]
// CHECK-LABEL: name = "box_that_a_loop_moves_is_prefetched"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %c = "scratch.buffer"() : () -> memref<8x8xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    scf.for %i = %n to %n step %n : i32 {
      %first = arith.muli %i, %n : i32
      %k = "tile.load"(%x, %first, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
      %s = "tile.matmul"(%a, %k) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      "scratch.write"(%s, %c) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
    }
  }) : (i32) -> ()
}) {name = "box_that_a_loop_moves_is_prefetched"} : () -> ()

// -----

// 128 rows are several panels on every instruction set. The prefetch comes before the loop of multiply-adds.
// CHECK: memref.prefetch
// CHECK: scf.for {{.*}} iter_args(
// CHECK-NOT: memref.prefetch
// CHECK: math.fma
// CHECK-NOT: memref.prefetch
// CHECK: scf.yield
// CHECK-LABEL: name = "several_panels_prefetch_outside_the_inner_loop"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<128x8xf32>
    %c = "scratch.buffer"() : () -> memref<128x8xf32>
    %a = "scratch.read"(%b) : (memref<128x8xf32>) -> tensor<128x8xf32>
    scf.for %i = %n to %n step %n : i32 {
      %first = arith.muli %i, %n : i32
      %k = "tile.load"(%x, %first, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
      %s = "tile.matmul"(%a, %k) : (tensor<128x8xf32>, tensor<8x8xf32>) -> tensor<128x8xf32>
      "scratch.write"(%s, %c) : (tensor<128x8xf32>, memref<128x8xf32>) -> ()
    }
  }) : (i32) -> ()
}) {name = "several_panels_prefetch_outside_the_inner_loop"} : () -> ()

// -----

// CHECK: vector.shuffle
// CHECK-LABEL: name = "dense_box_is_transposed_by_shuffles"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x16xf32>
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x16xf32>
    "scratch.write"(%a, %b) : (tensor<8x16xf32>, memref<8x16xf32>) -> ()
  }) : (i32) -> ()
}) {name = "dense_box_is_transposed_by_shuffles"} : () -> ()

// -----

// CHECK-NOT: vector.shuffle
// CHECK-LABEL: name = "box_that_is_dense_along_its_rows_is_not"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %a = "tile.load"(%x, %n, %n) {axes = [1, 0]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    "scratch.write"(%a, %b) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  }) : (i32) -> ()
}) {name = "box_that_is_dense_along_its_rows_is_not"} : () -> ()

// -----

// CHECK: %[[X:.*]] = "launch.buffer"
// CHECK: memref.prefetch %[[X]]
// CHECK: math.fma
// CHECK: vector.load %[[X]]{{.*}} vector<32xi8>
// CHECK: arith.addf
// CHECK: vector.store %{{.*}}, %[[X]]{{.*}} vector<32xi8>
// CHECK-LABEL: name = "matmul_adds_to_a_box_in_place"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %zero = arith.constant 0 : i32
  %eight = arith.constant 8 : i32
  %x = "tile.tensor"(%o, %n, %eight, %o, %o) {name = "x", written = true, alignment = 1} : (i64, i32, i32, i64, i64) -> memref<?x8xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    %old = "tile.load"(%x, %program, %zero) {axes = [1, 0]} : (memref<?x8xf32>, i32, i32) -> tensor<8x8xf32>
    %new = "tile.matmul"(%a, %a, %old) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%new, %x, %program, %zero) {axes = [1, 0]} : (tensor<8x8xf32>, memref<?x8xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "matmul_adds_to_a_box_in_place"} : () -> ()

// -----

// CHECK: tile.store: needs its tiles in scratch; run assign-scratch first
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    "tile.store"(%a, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "unscheduled"} : () -> ()

// -----

// CHECK: scf.for: needs its tiles in scratch; run assign-scratch first
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %r = scf.for %i = %n to %n step %n iter_args(%old = %a) -> tensor<8x8xf32> : i32 {
      scf.yield %old : tensor<8x8xf32>
    }
  }) : (i32) -> ()
}) {name = "carried_tile"} : () -> ()

// -----

// CHECK: tile.matmul: cannot be part of an expression
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %b = "scratch.buffer"() : () -> memref<8x8xf32>
    %a = "scratch.read"(%b) : (memref<8x8xf32>) -> tensor<8x8xf32>
    %s = "tile.matmul"(%a, %a) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %t = arith.negf %s : tensor<8x8xf32>
    "scratch.write"(%t, %b) : (tensor<8x8xf32>, memref<8x8xf32>) -> ()
  }) : (i32) -> ()
}) {name = "nested_matmul"} : () -> ()
