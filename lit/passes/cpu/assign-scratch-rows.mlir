// Row-major programs, and views.
// RUN: attncc opt %s --passes assign-scratch --split-input-file | FileCheck %s

// CHECK: "scratch.buffer"() {row_major = true} : () -> memref<1x16xf32>
// CHECK-NOT: memref<16x16xf32>
// CHECK: %[[K:.*]] = arith.extf {{.*}} to tensor<16x16xf32>
// CHECK: "tile.matmul"(%{{.*}}, %[[K]])
// CHECK-LABEL: name = "dense_rhs_is_converted_where_it_lies"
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
}) {name = "dense_rhs_is_converted_where_it_lies", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: %[[K:.*]] = "tile.load"{{.*}} -> tensor<16x16xf32>
// CHECK-NEXT: "scratch.write"(%[[K]],
// CHECK-LABEL: name = "rhs_with_any_strides_is_copied"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "rhs_with_any_strides_is_copied", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: %[[K:.*]] = "tile.load"{{.*}} -> tensor<16x16xf32>
// CHECK-NEXT: "scratch.write"(%[[K]],
// CHECK-LABEL: name = "rhs_whose_rows_may_be_cut_is_copied"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {kind = "offset", name = "x"} : () -> i64
  %z = arith.constant 0 : i32
  %w = arith.constant 16 : i32
  %x = "tile.tensor"(%o, %n, %w, %o, %o) {alignment = 1, name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x16xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%x, %z, %n) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "rhs_whose_rows_may_be_cut_is_copied", tiling = {row_major = true}} : () -> ()

// -----

// CHECK-NOT: memref<16x16xf32>
// CHECK-LABEL: name = "scattered_rhs_stays_where_it_lies"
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
  }) {axes = [0, 1], contig_rows = 1} : (memref<?x16xf32>) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%view, %z, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "scattered_rhs_stays_where_it_lies", tiling = {row_major = true}} : () -> ()

// -----

// CHECK: %[[K:.*]] = "tile.load"{{.*}} -> tensor<16x16xf32>
// CHECK-NEXT: "scratch.write"(%[[K]],
// CHECK-LABEL: name = "scattered_rhs_is_copied_if_it_is_read_by_scalars"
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
  }) {axes = [0, 1], contig_rows = 8} : (memref<?x16xf32>) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%view, %z, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "scattered_rhs_is_copied_if_it_is_read_by_scalars"} : () -> ()

// -----

// CHECK-NOT: memref<16x16xf32>
// CHECK-LABEL: name = "rhs_within_one_run_is_not"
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
  }) {axes = [0, 1], contig_rows = 16} : (memref<?x16xf32>) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %z, %z) {axes = [0, 1]} : (memref<?x16xf32>, i32, i32) -> tensor<1x16xf32>
    %k = "tile.load"(%view, %z, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<16x16xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<1x16xf32>, tensor<16x16xf32>) -> tensor<1x16xf32>
    "tile.store"(%s, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "rhs_within_one_run_is_not"} : () -> ()

// -----

// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]],
// CHECK-LABEL: name = "one_row_of_a_view_is_kept"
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
    %a = "tile.load"(%view, %z, %z) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<1x16xf32>
    %b = arith.negf %a : tensor<1x16xf32>
    "tile.store"(%b, %x, %z, %z) {axes = [0, 1]} : (tensor<1x16xf32>, memref<?x16xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "one_row_of_a_view_is_kept"} : () -> ()
