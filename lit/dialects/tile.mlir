// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK: %[[N:.*]] = "tile.argument"() {kind = "dim", name = "S"}
// CHECK: %[[X:.*]] = "tile.tensor"(
// CHECK: "tile.grid"(%[[N]])
// CHECK: %[[A:.*]] = "tile.load"(%[[X]], %[[N]], %[[N]]) {axes = [0, 1]}
// CHECK: %[[S:.*]] = "tile.matmul"(%[[A]], %[[A]]) {transposed = true}
// CHECK: %[[M:.*]] = "tile.reduce"(%[[S]]) {kind = "max"}
// CHECK: %[[I:.*]] = "tile.iota"() {axis = 0 : i64}
// CHECK: "tile.gather"(%[[X]], %[[I]],
// CHECK: "tile.any"
// CHECK: %[[B:.*]] = "tile.broadcast"(%[[M]])
// CHECK: "tile.store"(%[[B]], %[[X]],
// CHECK: name = "round_trip"
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %o = "tile.argument"() {axis = 0, kind = "stride", name = "x"} : () -> i64
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %s = "tile.matmul"(%a, %a) {transposed = true} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    %m = "tile.reduce"(%s) {kind = "max"} : (tensor<8x8xf32>) -> tensor<8x1xf32>
    %i = "tile.iota"() {axis = 0} : () -> tensor<8x1xi32>
    %g = "tile.gather"(%x, %i, %program) : (memref<?x?xf32>, tensor<8x1xi32>, i32) -> tensor<8x1xf32>
    %more = arith.cmpf ogt, %m, %g : tensor<8x1xf32>
    %any = "tile.any"(%more) : (tensor<8x1xi1>) -> i1
    %b = "tile.broadcast"(%m) : (tensor<8x1xf32>) -> tensor<8x8xf32>
    "tile.store"(%b, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
}) {name = "round_trip"} : () -> ()

// -----

// CHECK: tile.argument: kind is 'size'; it must be one of dim, stride
func.func @unknown_kind() {
  %0 = "tile.argument"() {kind = "size"} : () -> i32
  return
}

// -----

// CHECK: tile.argument: a stride, and only a stride, has an axis
func.func @stride_without_axis() {
  %0 = "tile.argument"() {kind = "stride", name = "x"} : () -> i64
  return
}

// -----

// CHECK: tile.argument: gives a scalar
func.func @tile_argument() {
  %0 = "tile.argument"() {kind = "value", name = "x"} : () -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.tensor: gives a memref of numbers
func.func @tensor_as_tile(%o: i64) {
  %0 = "tile.tensor"(%o) {name = "x"} : (i64) -> tensor<f32>
  return
}

// -----

// CHECK: tile.tensor: takes an i64 offset, 1 i32 sizes and 1 i64 strides
func.func @missing_stride(%n: i32, %o: i64) {
  %0 = "tile.tensor"(%o, %n) {name = "x"} : (i64, i32) -> memref<?xf32>
  return
}

// -----

// CHECK: tile.grid: count must be an i32
func.func @wide_count(%o: i64) {
  "tile.grid"(%o) ({
  ^bb0(%program: i32):
  }) : (i64) -> ()
  return
}

// -----

// CHECK: tile.grid: each condition must be an i1
func.func @wide_condition(%n: i32) {
  "tile.grid"(%n, %n) ({
  ^bb0(%program: i32):
  }) : (i32, i32) -> ()
  return
}

// -----

// CHECK: tile.grid: its block takes one i32
func.func @wide_program(%n: i32) {
  "tile.grid"(%n) ({
  ^bb0(%program: i64):
  }) : (i32) -> ()
  return
}

// -----

// CHECK: tile.load: needs a tile.tensor
func.func @load_from_memref(%x: memref<?x?xf32>, %n: i32) {
  %0 = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.load: needs an origin of 2 i32 indices
func.func @short_origin(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.load"(%x, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.load: moves a tile of f32
func.func @other_element(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf16>
  return
}

// -----

// CHECK: tile.load: axes is (0,); it must name the axis of the rows and of the columns
func.func @one_axis(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.load"(%x, %n, %n) {axes = [0]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.load: the tensor has no axis -1
func.func @long_side_without_axis(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.load"(%x, %n, %n) {axes = [0, -1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.store: stores only to a tensor that is marked as written
func.func @store_to_input(%n: i32, %o: i64, %t: tensor<8x8xf32>) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.store"(%t, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  return
}

// -----

// CHECK: tile.gather: needs a tile.tensor
func.func @gather_from_memref(%x: memref<?x?xf32>, %n: i32) {
  %0 = "tile.gather"(%x, %n, %n) : (memref<?x?xf32>, i32, i32) -> f32
  return
}

// -----

// CHECK: tile.gather: needs 2 indices of i32
func.func @wide_index(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.gather"(%x, %n, %o) : (memref<?x?xf32>, i32, i64) -> f32
  return
}

// -----

// CHECK: tile.gather: must give f32 in the shape of its indices, ()
func.func @tile_from_scalars(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %0 = "tile.gather"(%x, %n, %n) : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.iota: axis is 2; it must be 0 or 1
func.func @third_axis() {
  %0 = "tile.iota"() {axis = 2} : () -> tensor<8x1xi32>
  return
}

// -----

// CHECK: tile.iota: gives an i32 tile whose other side is 1
func.func @square_iota() {
  %0 = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
  return
}

// -----

// CHECK: tile.broadcast: cannot repeat tensor<8x8xf32> to fill tensor<8x16xf32>
func.func @stretch(%t: tensor<8x8xf32>) {
  %0 = "tile.broadcast"(%t) : (tensor<8x8xf32>) -> tensor<8x16xf32>
  return
}

// -----

// CHECK: tile.matmul: takes float tiles
func.func @integer_product(%t: tensor<8x8xf32>) {
  %0 = "tile.matmul"(%t, %t) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xi32>
  return
}

// -----

// CHECK: tile.matmul: lhs has 8 columns; rhs is 4 deep
func.func @depths_differ(%t: tensor<8x8xf32>, %u: tensor<4x8xf32>) {
  %0 = "tile.matmul"(%t, %u) : (tensor<8x8xf32>, tensor<4x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.matmul: must give a 8x4 tile
func.func @transposed_shape(%t: tensor<8x8xf32>, %u: tensor<4x8xf32>) {
  %0 = "tile.matmul"(%t, %u) {transposed = true} : (tensor<8x8xf32>, tensor<4x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.matmul: the accumulator must match the result
func.func @narrow_accumulator(%t: tensor<8x8xf32>) {
  %0 = "tile.matmul"(%t, %t, %t) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf64>
  return
}

// -----

// CHECK: tile.reduce: kind is 'min'; it must be "max" or "sum"
func.func @minimum(%t: tensor<8x8xf32>) {
  %0 = "tile.reduce"(%t) {kind = "min"} : (tensor<8x8xf32>) -> tensor<8x1xf32>
  return
}

// -----

// CHECK: tile.reduce: takes a float tile
func.func @integer_sum(%t: tensor<8x8xi32>) {
  %0 = "tile.reduce"(%t) {kind = "sum"} : (tensor<8x8xi32>) -> tensor<8x1xi32>
  return
}

// -----

// CHECK: tile.reduce: must give tensor<8x1xf32>
func.func @sum_of_columns(%t: tensor<8x8xf32>) {
  %0 = "tile.reduce"(%t) {kind = "sum"} : (tensor<8x8xf32>) -> tensor<1x8xf32>
  return
}

// -----

// CHECK: tile.any: takes a tile of i1
func.func @numbers_as_flags(%t: tensor<8x8xi32>) {
  %0 = "tile.any"(%t) : (tensor<8x8xi32>) -> i1
  return
}

// -----

// CHECK: tile.any: gives an i1
func.func @counted_flags(%t: tensor<8x1xi1>) {
  %0 = "tile.any"(%t) : (tensor<8x1xi1>) -> i32
  return
}

// -----

// CHECK-LABEL: module @views_round_trip {
// CHECK: %[[X:[a-z0-9_-]+]] = "tile.tensor"
// CHECK: %[[VIEW:[a-z0-9_-]+]] = "tile.view"(%[[X]])
// CHECK: "tile.yield"
// CHECK-NEXT: {axes = [0, 1], contig_rows = 16 : i64}
// CHECK: %[[ROWS:[a-z0-9_-]+]] = "tile.load"(%[[VIEW]],
// CHECK: %[[TOTAL:[a-z0-9_-]+]] = "tile.reduce_all"(%[[ROWS]]) {kind = "max"}
// CHECK: "tile.store_scalar"(%[[TOTAL]], %[[X]],
// CHECK: "tile.workspace"
module @views_round_trip {
  func.func @f(%o: i64, %n: i32) {
    %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
    %view = "tile.view"(%x) ({
    ^bb0(%row: i32, %column: i32):
      "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
    }) {axes = [0, 1], contig_rows = 16} : (memref<?x?xf32>) -> memref<?x?xf32>
    %rows = "tile.load"(%view, %n, %n) {axes = [0, -1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x1xf32>
    %v = "tile.reduce_all"(%rows) {kind = "max"} : (tensor<8x1xf32>) -> f32
    "tile.store_scalar"(%v, %x, %n, %n) : (f32, memref<?x?xf32>, i32, i32) -> ()
    "tile.workspace"(%o) : (i64) -> ()
    return
  }
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.workspace: takes an i64
func.func @f(%n: i32) {
  "tile.workspace"(%n) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: needs a tile.tensor
func.func @f(%n: i32) {
  %view = "tile.view"(%n) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1], contig_rows = 16} : (i32) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: gives a memref of the tensor's elements, and takes an i32 for each of its axes
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32):
    "tile.yield"(%n, %row, %row) : (i32, i32, i32) -> ()
  }) {axes = [0, 1], contig_rows = 16} : (memref<?x?xf32>) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: must yield an i32 count of rows and 2 indices
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%row, %column) : (i32, i32) -> ()
  }) {axes = [0, 1], contig_rows = 16} : (memref<?x?xf32>) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: axes is (2, 1); it must name the tensor's axis of rows and of columns
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
  }) {axes = [2, 1]} : (memref<?x?xf32>) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: first is 2; it must be an axis of the view
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1], first = 2} : (memref<?x?xf32>) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: its row_range must be two i32
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x, %n) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1]} : (memref<?x?xf32>, i32) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.view: contig_rows is 12, not 2^n
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %view = "tile.view"(%x) ({
  ^bb0(%row: i32, %column: i32):
    "tile.yield"(%n, %row, %column) : (i32, i32, i32) -> ()
  }) {axes = [0, 1], contig_rows = 12} : (memref<?x?xf32>) -> memref<?x?xf32>
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.store_scalar: needs a tile.tensor that is marked as written
func.func @f(%o: i64, %n: i32, %v: f32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.store_scalar"(%v, %x, %n, %n) : (f32, memref<?x?xf32>, i32, i32) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.store_scalar: needs 2 indices of i32
func.func @f(%o: i64, %n: i32, %v: f32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.store_scalar"(%v, %x, %n) : (f32, memref<?x?xf32>, i32) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.store_scalar: writes one f32
func.func @f(%o: i64, %n: i32) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.store_scalar"(%n, %x, %n, %n) : (i32, memref<?x?xf32>, i32, i32) -> ()
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.reduce_all: kind is 'min'; it must be
func.func @f(%rows: tensor<8x1xf32>) {
  %0 = "tile.reduce_all"(%rows) {kind = "min"} : (tensor<8x1xf32>) -> f32
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.reduce_all: takes a [rows, 1] float tile
func.func @f(%square: tensor<8x8xf32>) {
  %0 = "tile.reduce_all"(%square) {kind = "sum"} : (tensor<8x8xf32>) -> f32
  return
}

// -----

// CHECK-LABEL: Error:
// CHECK-SAME: tile.reduce_all: gives one f32
func.func @f(%rows: tensor<8x1xf32>) {
  %0 = "tile.reduce_all"(%rows) {kind = "sum"} : (tensor<8x1xf32>) -> f64
  return
}

// -----

// CHECK: tile.matmul: with transposed_lhs, only tile.atomic_add may use its result
func.func @crossed_rows_have_no_owner(%t: tensor<8x4xf32>) {
  %0 = "tile.matmul"(%t, %t) {transposed_lhs = true} : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<4x4xf32>
  %1 = arith.negf %0 : tensor<4x4xf32>
  return
}

// -----

// CHECK: tile.matmul: with transposed_lhs, it takes no accumulator and no transpose
func.func @crossed_and_transposed(%t: tensor<8x8xf32>) {
  %0 = "tile.matmul"(%t, %t) {transposed_lhs = true, transposed = true} : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

// CHECK: tile.atomic_add: adds only to a tile.tensor that is marked as written and in fragment order
func.func @add_in_plain_order(%at: i64, %n: i32, %t: tensor<8x8xf32>, %first: i1) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.atomic_add"(%t, %x, %first, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i1, i32, i32) -> ()
  return
}

// -----

// CHECK: tile.atomic_add: is_first must be an i1
func.func @wide_first(%at: i64, %n: i32, %t: tensor<8x8xf32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {written = true, fragment_order = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.atomic_add"(%t, %x, %n, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32, i32) -> ()
  return
}

// -----

// CHECK: tile.end_turns: needs a vector of i32 that is marked as written
func.func @unwritten_progress(%at: i64, %n: i32) {
  %x = "tile.tensor"(%at, %n, %at) : (i64, i32, i64) -> memref<?xi32>
  "tile.end_turns"(%x, %n) : (memref<?xi32>, i32) -> ()
  return
}

// -----

// CHECK: tile.pass_turn: its other operands must be i32
func.func @wide_position(%at: i64, %n: i32) {
  %x = "tile.tensor"(%at, %n, %at) {written = true} : (i64, i32, i64) -> memref<?xi32>
  "tile.pass_turn"(%x, %n, %at) : (memref<?xi32>, i32, i64) -> ()
  return
}

// -----

// CHECK: tile.grid: its queue must be two or more i32 that are written
func.func @short_queue(%at: i64, %n: i32) {
  %x = "tile.tensor"(%at, %n, %at) {written = true} : (i64, i32, i64) -> memref<1xi32>
  "tile.grid"(%n, %x) ({
  ^bb0(%program: i32):
  }) : (i32, memref<1xi32>) -> ()
  return
}

// -----

// CHECK: tile.live_rows: count must be an i32
func.func @wide_count(%at: i64) {
  "tile.live_rows"(%at) : (i64) -> ()
  return
}

// -----

// CHECK: tile.store: stores only a constant to a tensor in fragment order
func.func @store_in_atoms(%at: i64, %n: i32, %t: tensor<8x8xf32>) {
  %x = "tile.tensor"(%at, %n, %n, %at, %at) {fragment_order = true, written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.store"(%t, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  return
}

// -----

// CHECK: tile.swap_pairs: takes a tile of f32 or f64 with an even number of columns
func.func @swap_odd_columns(%t: tensor<8x3xf32>) {
  %0 = "tile.swap_pairs"(%t) : (tensor<8x3xf32>) -> tensor<8x3xf32>
  return
}

// -----

// CHECK: tile.part: gives an i32
func.func @wide_part() {
  %0 = "tile.part"() : () -> i64
  return
}

// -----

// CHECK: tile.swap_pairs: must give tensor<8x4xf32>
func.func @swap_to_another_shape(%t: tensor<8x4xf32>) {
  %0 = "tile.swap_pairs"(%t) : (tensor<8x4xf32>) -> tensor<8x2xf32>
  return
}

// -----

// CHECK: tile.slice: takes a tile and an i32
func.func @slice_at_i64(%t: tensor<8x128xf16>, %first: i64) {
  %0 = "tile.slice"(%t, %first) : (tensor<8x128xf16>, i64) -> tensor<8x64xf16>
  return
}

// -----

// CHECK: tile.slice: gives a multiple of 64 of its columns
func.func @slice_too_wide(%t: tensor<8x128xf16>, %first: i32) {
  %0 = "tile.slice"(%t, %first) : (tensor<8x128xf16>, i32) -> tensor<8x192xf16>
  return
}

// -----

// CHECK: tile.slice: must be the right operand of matmuls
func.func @slice_in_registers(%t: tensor<8x128xf16>, %first: i32) {
  %0 = "tile.slice"(%t, %first) : (tensor<8x128xf16>, i32) -> tensor<8x64xf16>
  %1 = arith.negf %0 : tensor<8x64xf16>
  return
}
