// RUN: attncc opt %s --passes expand-maths --split-input-file | FileCheck %s

// CHECK-LABEL: @exp2_shifts_into_the_exponent(
// CHECK-NOT: math.exp2
// CHECK: %[[BITS:.*]] = arith.shli
// CHECK-NEXT: %[[POWER:.*]] = arith.bitcast %[[BITS]]
// CHECK: %[[R:.*]] = arith.mulf %{{.*}}, %[[POWER]]
// CHECK-NEXT: return %[[R]]
func.func @exp2_shifts_into_the_exponent(%x: vector<8xf32>) -> vector<8xf32> {
  %r = math.exp2 %x : vector<8xf32>
  return %r : vector<8xf32>
}

// -----

// CHECK-LABEL: @no_function_is_left_in_f64(
// CHECK-NOT: math.{{exp|log|tanh|sin|cos|powf|floor|ceil|roundeven}}
// CHECK: return
func.func @no_function_is_left_in_f64(%v0: f64) -> f64 {
  %v1 = math.exp %v0 : f64
  %v2 = math.expm1 %v1 : f64
  %v3 = math.log %v2 : f64
  %v4 = math.log1p %v3 : f64
  %v5 = math.tanh %v4 : f64
  %v6 = math.sin %v5 : f64
  %v7 = math.cos %v6 : f64
  %v8 = math.floor %v7 : f64
  %v9 = math.ceil %v8 : f64
  %v10 = math.roundeven %v9 : f64
  %r = math.powf %v10, %v0 : f64
  return %r : f64
}

// -----

// CHECK-LABEL: @square_root_is_an_instruction(
// CHECK-NEXT: math.sqrt
func.func @square_root_is_an_instruction(%x: vector<8xf32>) -> vector<8xf32> {
  %r = math.sqrt %x : vector<8xf32>
  return %r : vector<8xf32>
}

// -----

// CHECK-LABEL: @bf16_widens_by_a_shift(
// CHECK-NOT: arith.extf
// CHECK: %[[BITS:.*]] = arith.shli
// CHECK-NEXT: arith.bitcast %[[BITS]] : i32 to f32
func.func @bf16_widens_by_a_shift(%x: bf16) -> f32 {
  %r = arith.extf %x : bf16 to f32
  return %r : f32
}

// -----

// CHECK-LABEL: @narrow_arithmetic_is_done_in_f32(
// CHECK: math.fma %{{.*}} : f32
// CHECK: arith.bitcast %{{.*}} : i16 to bf16
func.func @narrow_arithmetic_is_done_in_f32(%x: bf16) -> bf16 {
  %r = arith.mulf %x, %x : bf16
  return %r : bf16
}

// -----

// CHECK-LABEL: @a_product_is_rounded_before_it_is_added(
// CHECK: %[[ZERO:.*]] = arith.constant -0.0
// CHECK: %[[PRODUCT:.*]] = math.fma %arg0, %arg0, %[[ZERO]]
// CHECK-NEXT: arith.subf %[[PRODUCT]], %arg1
func.func @a_product_is_rounded_before_it_is_added(%x: f32, %y: f32) -> f32 {
  %product = arith.mulf %x, %x : f32
  %r = arith.subf %product, %y : f32
  return %r : f32
}
