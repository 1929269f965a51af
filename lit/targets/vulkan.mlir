// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts --target vulkan:intel-xe2 | FileCheck %s --check-prefix LAYOUTS
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,distribute --target vulkan:intel-xe2 | FileCheck %s --check-prefix XE2
// RUN: attncc opt %s --passes options-into-regions,narrow-types,tile-flash,clean-up,assign-layouts,allocate-pipelines,pipeline-copies,distribute --target vulkan:generic | FileCheck %s --check-prefix GENERIC

// The output enters the matrices before the loop.
// LAYOUTS: %[[ZERO:[0-9]+]] = "sched.convert"{{.*}} -> tensor<128x16xf32, "matrices">
// LAYOUTS: %[[LOOP:[0-9]+]]:3 = scf.for {{.*}}, %[[O:[a-z0-9]+]] = %[[ZERO]])
// The scores leave them at once.
// LAYOUTS: %[[S:[0-9]+]] = "tile.matmul"{{.*}} -> tensor<128x32xf32, "matrices">
// LAYOUTS-NEXT: "sched.convert"(%[[S]]) {{.*}} -> tensor<128x32xf32, "registers">
// The factors and the weights come to the output, which stays where it is.
// LAYOUTS: %[[FACTORS:[0-9]+]] = "sched.convert"{{.*}} -> tensor<128x16xf32, "matrices">
// LAYOUTS-NEXT: %[[SCALED:[0-9]+]] = arith.mulf %[[O]], %[[FACTORS]] : tensor<128x16xf32, "matrices">
// LAYOUTS: %[[P:[0-9]+]] = "sched.convert"{{.*}} -> tensor<128x32xf16, "matrices">
// LAYOUTS-NEXT: %[[NEXT:[0-9]+]] = "tile.matmul"(%[[P]], %{{[0-9]+}}, %[[SCALED]])
// LAYOUTS-NEXT: scf.yield {{.*}}, %[[NEXT]] :
// It leaves after the loop.
// LAYOUTS: "sched.convert"(%[[LOOP]]#2) {{.*}} -> tensor<128x16xf32, "registers">

// XE2: %[[PIPELINES:[a-z_0-9]+]] = memref.alloc() : memref<768xvector<4xi32>
// XE2: %[[SCRATCH:[a-z_0-9]+]] = memref.alloc() : memref<1152xvector<4xi32>
// XE2: %[[FACTORS:[a-z_0-9]+]] = memref.alloc() : memref<128xf32
// k is read straight from its pipeline, whose rows are padded from two chunks to three.
// XE2: gpu.subgroup_mma_load_matrix %[[PIPELINES]][{{.*}}] leadDimension 3 transpose {{.*}}<16x16xf16, "BOp">
// From there to the second product, a subgroup waits only for itself.
// XE2-NOT: gpu.barrier{{$}}
// XE2: spirv.ControlBarrier <Subgroup>
// XE2: gpu.subgroup_mma_store_matrix {{.*}}, %[[SCRATCH]][
// XE2-NOT: gpu.barrier{{$}}
// Every column of the factors is read from the same place.
// XE2: %[[ALPHA:[0-9]+]] = gpu.subgroup_mma_load_matrix %[[FACTORS]][{{.*}}] leadDimension 0 transpose
// XE2-NEXT: %[[SCALED:[0-9]+]] = gpu.subgroup_mma_elementwise mulf %{{[a-z0-9]+}}, %[[ALPHA]]
// XE2-NOT: gpu.barrier{{$}}
// XE2: %[[P:[0-9]+]] = gpu.subgroup_mma_load_matrix %[[SCRATCH]][{{.*}}<8x16xf16, "AOp">
// XE2: gpu.subgroup_mma_compute %[[P]], %{{[0-9]+}}, %[[SCALED]]

// Threads are numbered by their subgroups, whatever size those have.
// GENERIC: gpu.subgroup_id
// GENERIC: gpu.subgroup_size
// GENERIC: gpu.lane_id
// GENERIC-NOT: subgroup_mma
// The device's exp2 is not trusted with -inf.
// GENERIC: %[[POWER:[0-9]+]] = spirv.GL.Exp2
// GENERIC: arith.select %{{[0-9]+}}, %{{[a-z_0-9]+}}, %[[POWER]]
// GENERIC-NOT: subgroup_mma
"attn.graph"() ({
  %x = "attn.tensor"() {aligned = true, name = "x", shape = [1, 1, 128, 16]} : () -> tensor<1x1x128x16xf16>
  %o = "attn.sdpa"(%x, %x, %x) ({}, {}) {outputs = ["o"]}
    : (tensor<1x1x128x16xf16>, tensor<1x1x128x16xf16>, tensor<1x1x128x16xf16>) -> tensor<1x1x128x16xf16>
  "attn.output"(%o) {aligned = true, name = "o"} : (tensor<1x1x128x16xf16>) -> ()
}) {io_dtype = "f16", name = "plain"} : () -> ()
