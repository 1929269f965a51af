// RUN: not attncc opt %s --passes assign-scratch --split-input-file | FileCheck %s

// CHECK-LABEL: @chain_is_one_sweep_in_place(
// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]], %[[BUFFER:.*]]) :
// CHECK: math.exp2
// CHECK-NEXT: %[[C:.*]] = arith.negf
// CHECK-NEXT: "scratch.write"(%[[C]], %[[BUFFER]])
func.func @chain_is_one_sweep_in_place(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %b = math.exp2 %a : tensor<8x8xf32>
    %c = arith.negf %b : tensor<8x8xf32>
    "tile.store"(%c, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @sum_into_its_own_box_stays_in_the_tensor(
// CHECK: %[[SUM:.*]] = "tile.matmul"
// CHECK-NEXT: "tile.store"(%[[SUM]],
func.func @sum_into_its_own_box_stays_in_the_tensor(%n: i32, %o: i64) {
  %zero = arith.constant 0 : i32
  %eight = arith.constant 8 : i32
  %x = "tile.tensor"(%o, %n, %eight, %o, %o) {name = "x", written = true, alignment = 1} : (i64, i32, i32, i64, i64) -> memref<?x8xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %zero) {axes = [0, 1]} : (memref<?x8xf32>, i32, i32) -> tensor<8x8xf32>
    %old = "tile.load"(%x, %program, %zero) {axes = [1, 0]} : (memref<?x8xf32>, i32, i32) -> tensor<8x8xf32>
    %new = "tile.matmul"(%a, %a, %old) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%new, %x, %program, %zero) {axes = [1, 0]} : (tensor<8x8xf32>, memref<?x8xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @sum_into_another_box_does_not(
// CHECK: %[[SUM:.*]] = "tile.matmul"
// CHECK-NEXT: "scratch.write"(%[[SUM]],
func.func @sum_into_another_box_does_not(%n: i32, %o: i64) {
  %zero = arith.constant 0 : i32
  %eight = arith.constant 8 : i32
  %x = "tile.tensor"(%o, %n, %eight, %o, %o) {name = "x", written = true, alignment = 1} : (i64, i32, i32, i64, i64) -> memref<?x8xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %zero) {axes = [0, 1]} : (memref<?x8xf32>, i32, i32) -> tensor<8x8xf32>
    %old = "tile.load"(%x, %program, %zero) {axes = [1, 0]} : (memref<?x8xf32>, i32, i32) -> tensor<8x8xf32>
    %new = "tile.matmul"(%a, %a, %old) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%new, %x, %zero, %zero) {axes = [1, 0]} : (tensor<8x8xf32>, memref<?x8xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @tile_that_is_read_later_is_not_overwritten(
// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]], %[[BUFFER:.*]]) :
// CHECK: math.exp2
// CHECK-NOT: %[[BUFFER]]
// CHECK: "tile.store"
func.func @tile_that_is_read_later_is_not_overwritten(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %b = math.exp2 %a : tensor<8x8xf32>
    "tile.store"(%b, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
    "tile.store"(%a, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @reduction_joins_the_sweep_of_its_source(
// CHECK: %[[P:.*]] = math.exp2
// CHECK-NEXT: %[[SUM:.*]] = "tile.reduce"(%[[P]])
// CHECK-NEXT: "scratch.write"(%[[P]], %[[SUM]],
func.func @reduction_joins_the_sweep_of_its_source(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %p = math.exp2 %a : tensor<8x8xf32>
    "tile.store"(%p, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
    %sum = "tile.reduce"(%p) {kind = "sum"} : (tensor<8x8xf32>) -> tensor<8x1xf32>
    "tile.store"(%sum, %x, %n, %n) {axes = [0, -1]} : (tensor<8x1xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @rhs_is_read_in_place_and_lhs_is_spared(
// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]], %[[BUFFER:.*]]) :
// CHECK: %[[K:.*]] = "tile.load"
// CHECK-NEXT: "tile.matmul"(%{{.*}}, %[[K]])
// CHECK-NOT: %[[BUFFER]]
// CHECK: "tile.store"
func.func @rhs_is_read_in_place_and_lhs_is_spared(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %k = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%s, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @converted_rhs_is_row_major(
// CHECK: %[[ROWS:.*]] = "scratch.buffer"() {row_major = true}
// CHECK: %[[K:.*]] = arith.extf
// CHECK-NEXT: "scratch.write"(%[[K]], %[[ROWS]])
// CHECK-NEXT: %[[RHS:.*]] = "scratch.read"(%[[ROWS]])
// CHECK-NEXT: "tile.matmul"(%{{.*}}, %[[RHS]])
func.func @converted_rhs_is_row_major(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %y = "tile.tensor"(%o, %n, %n, %o, %o) {name = "y"} : (i64, i32, i32, i64, i64) -> memref<?x?xf16>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %h = "tile.load"(%y, %n, %n) {axes = [0, 1]} : (memref<?x?xf16>, i32, i32) -> tensor<8x8xf16>
    %k = arith.extf %h : tensor<8x8xf16> to tensor<8x8xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%s, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @carried_tile_is_updated_in_place(
// CHECK: scf.for
// CHECK-NOT: iter_args
// CHECK: %[[OLD:.*]] = "scratch.read"(%[[BUFFER:.*]]) :
// CHECK-NEXT: %[[SCALED:.*]] = arith.mulf %[[OLD]]
// CHECK: %[[NEW:.*]] = "tile.matmul"(%{{.*}}, %{{.*}}, %[[SCALED]])
// CHECK-NEXT: "scratch.write"(%[[NEW]], %[[BUFFER]])
// CHECK-NOT: scratch.write
// CHECK: "tile.store"
func.func @carried_tile_is_updated_in_place(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %r = scf.for %i = %n to %n step %n iter_args(%old = %a) -> tensor<8x8xf32> : i32 {
      %scaled = arith.mulf %old, %a : tensor<8x8xf32>
      %v = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
      %new = "tile.matmul"(%a, %v, %scaled) : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
      scf.yield %new : tensor<8x8xf32>
    }
    "tile.store"(%r, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @loop_does_not_overwrite_what_it_reads_again(
// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]], %[[BUFFER:.*]]) :
// CHECK: scf.for
// CHECK-NOT: %[[BUFFER]]
// CHECK: "tile.store"
func.func @loop_does_not_overwrite_what_it_reads_again(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    scf.for %i = %n to %n step %n : i32 {
      %b = math.exp2 %a : tensor<8x8xf32>
      "tile.store"(%b, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
    }
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @side_that_yields_its_input_does_nothing(
// CHECK: %[[A:.*]] = "tile.load"
// CHECK-NEXT: "scratch.write"(%[[A]], %[[BUFFER:.*]]) :
// CHECK: scf.if
// CHECK-NEXT: %[[B:.*]] = arith.negf
// CHECK-NEXT: "scratch.write"(%[[B]], %[[BUFFER]])
// CHECK-NOT: scratch.write
// CHECK: "tile.store"
func.func @side_that_yields_its_input_does_nothing(%n: i32, %o: i64, %flag: i1) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %r = scf.if %flag -> tensor<8x8xf32> {
      %b = arith.negf %a : tensor<8x8xf32>
      scf.yield %b : tensor<8x8xf32>
    } else {
      scf.yield %a : tensor<8x8xf32>
    }
    "tile.store"(%r, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK-LABEL: @any_takes_the_way_that_suits_all_rows(
// CHECK: %[[TRUE:.*]] = arith.constant true
// CHECK-NEXT: scf.if %[[TRUE]]
func.func @any_takes_the_way_that_suits_all_rows(%n: i32, %o: i64, %flag: i1) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %flags = "tile.broadcast"(%flag) : (i1) -> tensor<8x1xi1>
    %any = "tile.any"(%flags) : (tensor<8x1xi1>) -> i1
    scf.if %any {
    }
  }) : (i32) -> ()
  return
}

// -----

// CHECK: tile.matmul: rhs must be a tile.load, converted or not
func.func @computed_rhs(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<8x8xf32>
    %k = arith.negf %a : tensor<8x8xf32>
    %s = "tile.matmul"(%a, %k) : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
    "tile.store"(%s, %x, %n, %n) {axes = [0, 1]} : (tensor<8x8xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK: tile.grid: its tiles need 2097280 bytes of scratch; a CPU has 1048576
func.func @too_large(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %a = "tile.load"(%x, %n, %n) {axes = [0, 1]} : (memref<?x?xf32>, i32, i32) -> tensor<512x1024xf32>
    "tile.store"(%a, %x, %n, %n) {axes = [0, 1]} : (tensor<512x1024xf32>, memref<?x?xf32>, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// -----

// CHECK: tile.grid: takes no conditions on a CPU
func.func @conditional(%n: i32, %runs: i1) {
  "tile.grid"(%n, %runs) ({
  ^bb0(%program: i32):
  }) : (i32, i1) -> ()
  return
}
