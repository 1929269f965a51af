// RUN: not attncc opt %s --split-input-file | FileCheck %s
// RUN: not attncc opt %s --passes no-such-pass 2>&1 | FileCheck %s --check-prefix UNKNOWN
// RUN: echo 'func.func @f() { return }' | attncc opt - --locations | FileCheck %s --check-prefix LOCATIONS

// UNKNOWN: Error: --passes names 'no-such-pass'; the passes are {{.*}}build-launch
// LOCATIONS: loc("-":1:1)

// CHECK: func.func @printed_as_it_is
func.func @printed_as_it_is() {
  return
}

// -----

// An error takes its chunk's place, and counts the lines of the whole file.
// CHECK: Error: {{.*}}opt.mlir:[[# @LINE + 1]]:1: tile.nothing: there is no such op
"tile.nothing"() : () -> ()

// -----

"tile.kernel"() ({
  // CHECK: Error: {{.*}}opt.mlir:[[# @LINE + 1]]:10: arith.addi: uses a value before it is defined
  %sum = arith.addi %one, %one : i32
  %one = arith.constant 1 : i32
}) {name = "late"} : () -> ()

// -----

// CHECK: func.func @the_run_goes_on
func.func @the_run_goes_on() {
  return
}
