// RUN: attncc opt %s --passes tile-flash --target cuda:sm_80 | FileCheck %s
// RUN: attncc opt %s --passes tile-flash,assign-layouts --target cuda:sm_80 | FileCheck %s --check-prefix COPIES

// k and v are widened to the type of q, and the bytes of int8 are signed.
// CHECK: scf.for
// CHECK: %[[BYTES:[0-9]+]] = "tile.load"({{.*}}xi8>{{$}}
// CHECK: %[[SIGNED:[0-9]+]] = arith.sitofp %[[BYTES]]
// CHECK: %[[K:[0-9]+]] = arith.truncf %[[SIGNED]] {{.*}}xbf16>
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[K]])
// CHECK: %[[V:[0-9]+]] = arith.extf {{.*}}xf8E4M3FN> to {{.*}}xbf16>
// CHECK: "tile.matmul"(%{{[0-9]+}}, %[[V]],

// The copy into shared memory converts them.
// COPIES: scf.for
// COPIES: "sched.copy_to_shared"({{.*}} : (memref<{{.*}}xi8>, {{.*}}xbf16, "shared
// COPIES-NOT: arith.sitofp
// COPIES: "sched.copy_to_shared"({{.*}} : (memref<{{.*}}xf8E4M3FN>, {{.*}}xbf16, "shared
!q = tensor<1x2x256x32xbf16>
!k = tensor<1x2x256x32xsi8>
!v = tensor<1x2x256x32xf8E4M3FN>
"attn.graph"() ({
  %q = "attn.tensor"() {name = "q", shape = [1, 2, 256, 32]} : () -> !q
  %k = "attn.tensor"() {name = "k", shape = [1, 2, 256, 32]} : () -> !k
  %v = "attn.tensor"() {name = "v", shape = [1, 2, 256, 32]} : () -> !v
  %o = "attn.flash"(%q, %k, %v) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32):
    "attn.yield"(%s) : (f32) -> ()
  }, {}, {}, {}, {}, {}, {}, {}, {}, {}) {outputs = ["o"]} : (!q, !k, !v) -> !q
  "attn.output"(%o) {name = "o"} : (!q) -> ()
}) {io_dtype = "bf16", name = "g"} : () -> ()
