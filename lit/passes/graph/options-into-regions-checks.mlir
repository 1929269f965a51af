// RUN: attncc opt %s --passes options-into-regions --target cuda:sm_80 | FileCheck %s
// RUN: attncc opt %s --passes options-into-regions --target cpu | FileCheck %s --check-prefix CPU

// A GPU's host does not read `left`, so a bad one makes the sink NaN. It does read a scale that travels by value.
// CHECK: ^bb0(%{{arg[0-9]+}}: i64, %{{arg[0-9]+}}: i64):
// CHECK: %[[NONE:[a-z0-9_-]+]] = arith.constant 0xFFF0000000000000
// CHECK: %[[LEFT:[a-z0-9_-]+]] = "attn.read"
// CHECK: %[[VALID:[a-z0-9_-]+]] = arith.cmpi sge, %[[LEFT]], %c-1
// CHECK-NOT: arith.cmpf
// CHECK: %[[NAN:[a-z0-9_-]+]] = arith.constant 0x7FF8000000000000
// CHECK: arith.select %[[VALID]], %[[NONE]], %[[NAN]]
// CPU-NOT: 0x7FF8000000000000
module {
  "attn.graph"() ({
    %x = "attn.tensor"() {name = "x", shape = [1, 2, "S", 8]} : () -> tensor<1x2x?x8xf32>
    %scale = "attn.tensor"() {name = "scale", shape = [1], by_value = true} : () -> tensor<1xf32>
    %left = "attn.tensor"() {name = "left", shape = [1]} : () -> tensor<1xi32>
    %o = "attn.sdpa"(%x, %x, %x, %scale, %left) ({}, {}) {outputs = ["o"], inputs = ["scale", "left"]}
        : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1xf32>, tensor<1xi32>) -> tensor<1x2x?x8xf32>
    "attn.output"(%o) {name = "o"} : (tensor<1x2x?x8xf32>) -> ()
  }) {io_dtype = "f32", name = "g"} : () -> ()
}
