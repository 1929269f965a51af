// Row-major programs, views, totals and puts.
// RUN: attncc opt %s --passes assign-scratch,vectorize --split-input-file | FileCheck %s

// CHECK: arith.minsi %{{.*}}, %c8{{.*}} : index
// CHECK-NEXT: arith.constant 0
// CHECK-NEXT: %[[LIVE:.*]] = arith.maxsi
// CHECK: scf.for %{{.*}} to %[[LIVE]]
// CHECK: math.exp2 %{{.*}} : vector<{{8|16}}xf32>
// CHECK-LABEL: name = "only_rows_that_are_stored_are_computed"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<8x16xf32>
    %b = math.exp2 %a : tensor<8x16xf32>
    "tile.store"(%b, %x, %program, %z) {axes = [0, 1]} : (tensor<8x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "only_rows_that_are_stored_are_computed", tiling = {row_major = true}} : () -> ()

// -----

// CHECK-NOT: arith.maxsi
// CHECK: math.exp2
// CHECK-LABEL: name = "a_total_needs_all_rows"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<2x16xf32>
    %b = math.exp2 %a : tensor<2x16xf32>
    "tile.store"(%b, %x, %program, %z) {axes = [0, 1]} : (tensor<2x16xf32>, memref<?x16xf32>, i32, i32) -> ()
    %sums = "tile.reduce"(%a) {kind = "sum"} : (tensor<2x16xf32>) -> tensor<2x1xf32>
    %most = "tile.reduce_all"(%sums) {kind = "max"} : (tensor<2x1xf32>) -> f32
    "tile.store_scalar"(%most, %x, %z, %z) : (f32, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "a_total_needs_all_rows", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: %[[FIRST:.*]] = memref.load {{.*}}xf32,
// CHECK: %[[SECOND:.*]] = memref.load {{.*}}xf32,
// CHECK-NEXT: %[[MOST:.*]] = arith.maxnumf %[[FIRST]], %[[SECOND]] : f32
// CHECK: %[[BYTES:.*]] = llvm.bitcast %[[MOST]] : f32 to vector<4xi8>
// CHECK: vector.store %[[BYTES]]
// CHECK-LABEL: name = "total_is_a_scalar_that_put_writes"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<2x16xf32>
    %sums = "tile.reduce"(%a) {kind = "sum"} : (tensor<2x16xf32>) -> tensor<2x1xf32>
    %most = "tile.reduce_all"(%sums) {kind = "max"} : (tensor<2x1xf32>) -> f32
    "tile.store_scalar"(%most, %x, %z, %z) : (f32, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "total_is_a_scalar_that_put_writes"} : () -> ()

// -----

// CHECK: arith.extf %{{.*}} : vector<16xbf16> to vector<16xf32>
// CHECK: memref.load {{.*}}memref<16xf32
// CHECK-NEXT: %[[P:.*]] = vector.broadcast
// CHECK-NEXT: math.fma %{{.*}}, %[[P]]
// CHECK-LABEL: name = "product_multiplies_rows_of_rhs_by_scalars"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xbf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %q = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xbf16>, i32, i32) -> tensor<1x16xbf16>
    %a = arith.extf %q : tensor<1x16xbf16> to tensor<1x16xf32>
    %h = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xbf16>, i32, i32) -> tensor<16x16xbf16>
    %k = arith.extf %h : tensor<16x16xbf16> to tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    %r = arith.truncf %s : tensor<1x16xf32> to tensor<1x16xbf16>
    "tile.store"(%r, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xbf16>, memref<?x16xbf16>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "product_multiplies_rows_of_rhs_by_scalars", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: math.fma
// CHECK: %[[LOW:.*]] = vector.shuffle %[[A:[0-9]+]], %[[B:[0-9]+]] [0, 1,
// CHECK-NEXT: %[[HIGH:.*]] = vector.shuffle %[[A]], %[[B]]
// CHECK-NEXT: arith.addf %[[LOW]], %[[HIGH]]
// CHECK-LABEL: name = "dot_products_share_their_shuffles"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) {transposed = true} : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "dot_products_share_their_shuffles", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: scf.for %{{.*}} to %c32{{.*}} step %c4
// CHECK: arith.xori
// CHECK: vector.store {{.*}} vector<4xi64>
// CHECK: memref.prefetch
// CHECK-LABEL: name = "each_run_of_this_box_and_the_next_is_located_once"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    %left = arith.subi %n, %row : i32
    %place = arith.xori %row, %n : i32
    "tile.yield"(%left, %place, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1], contig_rows = 4} : (memref<?x16xf32>) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    scf.for %i = %z to %n step %w : i32 {
      %first = arith.muli %i, %w : i32
      %k = "tile.load"(%view, %first, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<16x16xf32>
      %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
      "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
    }
  }) : (i32) -> ()
}) {name = "each_run_of_this_box_and_the_next_is_located_once", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: %[[LEFT:.*]] = arith.subi {{.*}} : i32
// CHECK: %[[AT_MOST:.*]] = arith.minsi %[[LEFT]], %c8
// CHECK: arith.maxsi %[[AT_MOST]], %c0
// CHECK-LABEL: name = "box_of_a_view_has_the_rows_that_are_left"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    %left = arith.subi %n, %row : i32
    %place = arith.xori %row, %n : i32
    "tile.yield"(%left, %place, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1]} : (memref<?x16xf32>) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%view, %z, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x16xf32>
    "tile.store"(%a, %x, %z, %z) {axes = [0, 1]} : (tensor<8x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "box_of_a_view_has_the_rows_that_are_left"} : () -> ()
