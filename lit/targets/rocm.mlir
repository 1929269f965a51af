// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies --target rocm:gfx942 | FileCheck %s --check-prefix SCHEDULED
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,distribute --target rocm:gfx90a | FileCheck %s --check-prefix CDNA
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,distribute --target rocm:gfx1100 | FileCheck %s --check-prefix RDNA3

// k and v get two stages each, and q goes straight to registers.
// SCHEDULED: %[[K:[0-9]+]] = "sched.pipeline"{{.*}} -> memref<2x64x32xf16>
// SCHEDULED: %[[V:[0-9]+]] = "sched.pipeline"{{.*}} -> memref<2x64x32xf16>
// SCHEDULED-NOT: "sched.pipeline"
// SCHEDULED: %[[Q:[0-9]+]] = "tile.load"{{.*}} -> tensor<128x32xf16, "registers">
// The bias is asked for before the next step's tiles, and well before it is needed.
// SCHEDULED: scf.for
// SCHEDULED: "tile.load"{{.*}} -> tensor<128x64xf16, "registers">
// SCHEDULED-NEXT: "sched.start_fill"(%[[K]],
// SCHEDULED-NEXT: "sched.start_fill"(%[[V]],
// SCHEDULED: "tile.matmul"(%[[Q]],
// Only v is stored transposed.
// SCHEDULED: shared1 = {{.*}}transposes = []}, shared2 = {{.*}}transposes = [32, 2]}

// On gfx90a, P is scaled by 2^15, clear of f16's subnormals.
// CDNA: %[[MAX_OFFSET:[a-z_0-9]+]] = arith.constant -1.500000e+01 : f32
// CDNA: amdgpu.mfma 32x32x8 {{.*}} : vector<4xf16>, vector<4xf16>, vector<16xf32>
// CDNA: %[[OFFSET:[0-9]+]] = arith.subf %{{[0-9]+}}, %[[MAX_OFFSET]] : f32
// CDNA: %[[EXPONENT:[0-9]+]] = math.fma {{.*}}, %[[OFFSET]] : f32
// CDNA: rocdl.exp2 %[[EXPONENT]]
// The weights reach the second product without a trip through LDS.
// CDNA-NOT: llvm.store
// CDNA: amdgpu.mfma 32x32x8

// On RDNA 3, the half waves exchange their P first.
// RDNA3: amdgpu.wmma 16x16x16 {{.*}} : vector<16xf16>, vector<16xf16>, vector<8xf32>
// RDNA3: %[[PAIR:[0-9]+]] = llvm.bitcast {{.*}} : vector<2xf16> to i32
// RDNA3: rocdl.permlanex16 %[[PAIR]], %[[PAIR]],
// RDNA3: amdgpu.wmma 16x16x16
"attn.graph"() ({
  %x = "attn.tensor"() {aligned = true, name = "x", shape = [1, 1, 128, 32]} : () -> tensor<1x1x128x32xf16>
  %bias = "attn.tensor"() {aligned = true, name = "bias", shape = [1, 1, 128, 128]} : () -> tensor<1x1x128x128xf16>
  %o = "attn.sdpa"(%x, %x, %x, %bias) ({}, {}) {inputs = ["bias"], outputs = ["o"]}
    : (tensor<1x1x128x32xf16>, tensor<1x1x128x32xf16>, tensor<1x1x128x32xf16>, tensor<1x1x128x128xf16>) -> tensor<1x1x128x32xf16>
  "attn.output"(%o) {aligned = true, name = "o"} : (tensor<1x1x128x32xf16>) -> ()
}) {io_dtype = "f16", name = "biased"} : () -> ()
