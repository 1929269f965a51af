// RUN: attncc opt %s --passes reroll-loops | FileCheck %s

!m = memref<?x?xf32>
!i = tensor<8x1xi32>
!t = tensor<8x1xf32>

// CHECK-LABEL: @a_sum_becomes_a_loop(
// CHECK: %[[SUM:.*]] = scf.for %{{.*}} iter_args(%[[BEFORE:.*]] = %
// CHECK: %[[TERM:.*]] = "tile.gather"
// CHECK-NEXT: arith.addf %[[BEFORE]], %[[TERM]]
// CHECK-NOT: "tile.gather"
// CHECK: "tile.store"(%[[SUM]],
func.func @a_sum_becomes_a_loop(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %y = "tile.tensor"(%o, %n, %n, %o, %o) {name = "y", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %i = "tile.iota"() {axis = 0} : () -> !i
    %sum0 = "tile.gather"(%x, %i, %program) : (!m, !i, i32) -> !t
    %c0 = arith.constant 3 : i32  %x0 = "tile.gather"(%x, %i, %c0) : (!m, !i, i32) -> !t  %sum1 = arith.addf %sum0, %x0 : !t
    %c1 = arith.constant 6 : i32  %x1 = "tile.gather"(%x, %i, %c1) : (!m, !i, i32) -> !t  %sum2 = arith.addf %sum1, %x1 : !t
    %c2 = arith.constant 9 : i32  %x2 = "tile.gather"(%x, %i, %c2) : (!m, !i, i32) -> !t  %sum3 = arith.addf %sum2, %x2 : !t
    %c3 = arith.constant 12 : i32  %x3 = "tile.gather"(%x, %i, %c3) : (!m, !i, i32) -> !t  %sum4 = arith.addf %sum3, %x3 : !t
    %c4 = arith.constant 15 : i32  %x4 = "tile.gather"(%x, %i, %c4) : (!m, !i, i32) -> !t  %sum5 = arith.addf %sum4, %x4 : !t
    %c5 = arith.constant 18 : i32  %x5 = "tile.gather"(%x, %i, %c5) : (!m, !i, i32) -> !t  %sum6 = arith.addf %sum5, %x5 : !t
    %c6 = arith.constant 21 : i32  %x6 = "tile.gather"(%x, %i, %c6) : (!m, !i, i32) -> !t  %sum7 = arith.addf %sum6, %x6 : !t
    %c7 = arith.constant 24 : i32  %x7 = "tile.gather"(%x, %i, %c7) : (!m, !i, i32) -> !t  %sum8 = arith.addf %sum7, %x7 : !t
    %c8 = arith.constant 27 : i32  %x8 = "tile.gather"(%x, %i, %c8) : (!m, !i, i32) -> !t  %sum9 = arith.addf %sum8, %x8 : !t
    %c9 = arith.constant 30 : i32  %x9 = "tile.gather"(%x, %i, %c9) : (!m, !i, i32) -> !t  %sum10 = arith.addf %sum9, %x9 : !t
    %c10 = arith.constant 33 : i32  %x10 = "tile.gather"(%x, %i, %c10) : (!m, !i, i32) -> !t  %sum11 = arith.addf %sum10, %x10 : !t
    %c11 = arith.constant 36 : i32  %x11 = "tile.gather"(%x, %i, %c11) : (!m, !i, i32) -> !t  %sum12 = arith.addf %sum11, %x11 : !t
    "tile.store"(%sum12, %y, %n, %n) {axes = [0, 1]} : (!t, !m, i32, i32) -> ()
  }) : (i32) -> ()
  return
}

// CHECK-LABEL: @scattered_terms_become_a_loop(
// CHECK: scf.for
// CHECK: %[[TERM:.*]] = "tile.gather"
// CHECK-NEXT: "tile.scatter"(%[[TERM]],
// CHECK-NOT: "tile.scatter"
func.func @scattered_terms_become_a_loop(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %y = "tile.tensor"(%o, %n, %n, %o, %o) {name = "y", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %i = "tile.iota"() {axis = 0} : () -> !i
    %sum0 = "tile.gather"(%x, %i, %program) : (!m, !i, i32) -> !t
    %c0 = arith.constant 0 : i32  %x0 = "tile.gather"(%x, %i, %c0) : (!m, !i, i32) -> !t
    "tile.scatter"(%x0, %y, %i, %c0) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c1 = arith.constant 1 : i32  %x1 = "tile.gather"(%x, %i, %c1) : (!m, !i, i32) -> !t
    "tile.scatter"(%x1, %y, %i, %c1) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c2 = arith.constant 2 : i32  %x2 = "tile.gather"(%x, %i, %c2) : (!m, !i, i32) -> !t
    "tile.scatter"(%x2, %y, %i, %c2) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c3 = arith.constant 3 : i32  %x3 = "tile.gather"(%x, %i, %c3) : (!m, !i, i32) -> !t
    "tile.scatter"(%x3, %y, %i, %c3) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c4 = arith.constant 4 : i32  %x4 = "tile.gather"(%x, %i, %c4) : (!m, !i, i32) -> !t
    "tile.scatter"(%x4, %y, %i, %c4) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c5 = arith.constant 5 : i32  %x5 = "tile.gather"(%x, %i, %c5) : (!m, !i, i32) -> !t
    "tile.scatter"(%x5, %y, %i, %c5) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c6 = arith.constant 6 : i32  %x6 = "tile.gather"(%x, %i, %c6) : (!m, !i, i32) -> !t
    "tile.scatter"(%x6, %y, %i, %c6) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c7 = arith.constant 7 : i32  %x7 = "tile.gather"(%x, %i, %c7) : (!m, !i, i32) -> !t
    "tile.scatter"(%x7, %y, %i, %c7) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c8 = arith.constant 8 : i32  %x8 = "tile.gather"(%x, %i, %c8) : (!m, !i, i32) -> !t
    "tile.scatter"(%x8, %y, %i, %c8) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c9 = arith.constant 9 : i32  %x9 = "tile.gather"(%x, %i, %c9) : (!m, !i, i32) -> !t
    "tile.scatter"(%x9, %y, %i, %c9) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c10 = arith.constant 10 : i32  %x10 = "tile.gather"(%x, %i, %c10) : (!m, !i, i32) -> !t
    "tile.scatter"(%x10, %y, %i, %c10) {kind = "sum"} : (!t, !m, !i, i32) -> ()
    %c11 = arith.constant 11 : i32  %x11 = "tile.gather"(%x, %i, %c11) : (!m, !i, i32) -> !t
    "tile.scatter"(%x11, %y, %i, %c11) {kind = "sum"} : (!t, !m, !i, i32) -> ()
  }) : (i32) -> ()
  return
}

// CHECK-LABEL: @uneven_places_stay(
// CHECK-NOT: scf.for
func.func @uneven_places_stay(%n: i32, %o: i64) {
  %x = "tile.tensor"(%o, %n, %n, %o, %o) {name = "x"} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  %y = "tile.tensor"(%o, %n, %n, %o, %o) {name = "y", written = true} : (i64, i32, i32, i64, i64) -> memref<?x?xf32>
  "tile.grid"(%n) ({
  ^bb0(%program: i32):
    %i = "tile.iota"() {axis = 0} : () -> !i
    %sum0 = "tile.gather"(%x, %i, %program) : (!m, !i, i32) -> !t
    %c0 = arith.constant 0 : i32  %x0 = "tile.gather"(%x, %i, %c0) : (!m, !i, i32) -> !t  %sum1 = arith.addf %sum0, %x0 : !t
    %c1 = arith.constant 1 : i32  %x1 = "tile.gather"(%x, %i, %c1) : (!m, !i, i32) -> !t  %sum2 = arith.addf %sum1, %x1 : !t
    %c2 = arith.constant 2 : i32  %x2 = "tile.gather"(%x, %i, %c2) : (!m, !i, i32) -> !t  %sum3 = arith.addf %sum2, %x2 : !t
    %c3 = arith.constant 3 : i32  %x3 = "tile.gather"(%x, %i, %c3) : (!m, !i, i32) -> !t  %sum4 = arith.addf %sum3, %x3 : !t
    %c4 = arith.constant 4 : i32  %x4 = "tile.gather"(%x, %i, %c4) : (!m, !i, i32) -> !t  %sum5 = arith.addf %sum4, %x4 : !t
    %c5 = arith.constant 5 : i32  %x5 = "tile.gather"(%x, %i, %c5) : (!m, !i, i32) -> !t  %sum6 = arith.addf %sum5, %x5 : !t
    %c6 = arith.constant 7 : i32  %x6 = "tile.gather"(%x, %i, %c6) : (!m, !i, i32) -> !t  %sum7 = arith.addf %sum6, %x6 : !t
    %c7 = arith.constant 8 : i32  %x7 = "tile.gather"(%x, %i, %c7) : (!m, !i, i32) -> !t  %sum8 = arith.addf %sum7, %x7 : !t
    %c8 = arith.constant 9 : i32  %x8 = "tile.gather"(%x, %i, %c8) : (!m, !i, i32) -> !t  %sum9 = arith.addf %sum8, %x8 : !t
    %c9 = arith.constant 10 : i32  %x9 = "tile.gather"(%x, %i, %c9) : (!m, !i, i32) -> !t  %sum10 = arith.addf %sum9, %x9 : !t
    %c10 = arith.constant 11 : i32  %x10 = "tile.gather"(%x, %i, %c10) : (!m, !i, i32) -> !t  %sum11 = arith.addf %sum10, %x10 : !t
    %c11 = arith.constant 12 : i32  %x11 = "tile.gather"(%x, %i, %c11) : (!m, !i, i32) -> !t  %sum12 = arith.addf %sum11, %x11 : !t
    "tile.store"(%sum12, %y, %n, %n) {axes = [0, 1]} : (!t, !m, i32, i32) -> ()
  }) : (i32) -> ()
  return
}
