// RUN: attncc opt %s --passes options-into-regions,clean-up,bound-masks,simplify-scores,clean-up,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,pipeline-matmuls,specialise-warps --target cuda:sm_90a > %t.hopper
// RUN: attncc opt %t.hopper --passes distribute --target cuda:sm_90a | FileCheck %s --check-prefix HOPPER
// RUN: attncc opt %s --passes options-into-regions,clean-up,bound-masks,simplify-scores,clean-up,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,pipeline-matmuls,specialise-warps --target cuda:sm_80 > %t.ampere
// RUN: attncc opt %t.ampere --passes distribute --target cuda:sm_80 | FileCheck %s --check-prefix AMPERE

// The scheduled level goes through its text on the way.

// Tensor maps are built while the previous kernel may still run, and published after it.
// HOPPER: griddepcontrol.launch_dependents
// HOPPER: tensormap.replace
// HOPPER-NOT: tensormap.cp_fenceproxy
// HOPPER: griddepcontrol.wait
// HOPPER: tensormap.cp_fenceproxy
// The producer gives up registers and copies by TMA, once a stage is empty.
// HOPPER: setmaxnreg.dec
// HOPPER: mbarrier.try_wait
// HOPPER: cp.async.bulk.tensor
// The consumers take the registers, and multiply once a stage is full.
// HOPPER: setmaxnreg.inc
// HOPPER: mbarrier.try_wait
// HOPPER: wgmma.mma_async
// In the loop, a step's QK overlaps the previous step's PV, and P is overwritten only after PV's wait.
// HOPPER: wgmma.wait_group.sync.aligned 1
// HOPPER-NOT: cvt.rn.f16x2
// HOPPER: wgmma.wait_group.sync.aligned 0
// HOPPER: ex2.approx
// HOPPER: "launch.shape"{{.*}}threads = 384

// All threads copy, and the weights reach the second product without a trip through shared memory.
// AMPERE: cp.async.cg
// AMPERE: ldmatrix
// AMPERE: mma.sync.aligned.m16n8k16
// AMPERE: ex2.approx
// AMPERE-NOT: llvm.store
// AMPERE: ldmatrix{{.*}}.trans
// AMPERE: mma.sync.aligned.m16n8k16
"attn.graph"() ({
  %x = "attn.tensor"() {aligned = true, name = "x", shape = [1, 1, 512, 128]} : () -> tensor<1x1x512x128xf16>
  %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"]}
      : (tensor<1x1x512x128xf16>, tensor<1x1x512x128xf16>, tensor<1x1x512x128xf16>) -> tensor<1x1x512x128xf16>
  "attn.output"(%o) {aligned = true, name = "o"} : (tensor<1x1x512x128xf16>) -> ()
}) {io_dtype = "f16", name = "g"} : () -> ()
