// RUN: not attncc opt %s --passes build-launch --split-input-file | FileCheck %s

// A buffer is one binding, whatever types it is asked for in, and is read-only unless some use writes it.
// CHECK: bindings = [#hal.pipeline.binding<storage_buffer, ReadOnly>, #hal.pipeline.binding<storage_buffer>]>
// CHECK: binding(0) alignment(16) flags(ReadOnly) : memref<?xi32,
// CHECK: binding(1) alignment(16) : memref<?xi32,
// CHECK: binding(1) alignment(16) : memref<?xvector<4xf16>,
// CHECK: util.func public @main(%{{.*}}: !hal.buffer, %[[OUT:.*]]: !hal.buffer) -> !hal.buffer
// CHECK: util.return %[[OUT]]
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %y = "launch.buffer"() {name = "y"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %z = "launch.buffer"() {name = "y", written = true} : () -> memref<?xvector<4xf16>, #hal.descriptor_type<storage_buffer>>
}) {name = "k"} : () -> ()

// -----

// A 64-bit argument takes two constants, low half first. One that only sizes the grid takes none.
// CHECK: #hal.pipeline.layout<constants = 2,
// CHECK: %[[LOW:.*]] = hal.interface.constant.load {{.*}} ordinal(0)
// CHECK: %[[HIGH:.*]] = hal.interface.constant.load {{.*}} ordinal(1)
// CHECK: %[[WIDE_LOW:.*]] = arith.extui %[[LOW]]
// CHECK: %[[WIDE_HIGH:.*]] = arith.extui %[[HIGH]]
// CHECK: %[[SHIFTED:.*]] = arith.shli %[[WIDE_HIGH]]
// CHECK: %[[BITS:.*]] = arith.ori %[[WIDE_LOW]], %[[SHIFTED]]
// CHECK: %[[SCALE:.*]] = arith.bitcast %[[BITS]] : i64 to f64
// CHECK: arith.negf %[[SCALE]]
"tile.kernel"() ({
  %n = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %scale = "tile.argument"() {kind = "value", name = "scale"} : () -> f64
  %none = arith.constant 0 : i64
  "launch.shape"(%n, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %used = arith.negf %scale : f64
}) {name = "k"} : () -> ()

// -----

// The host computes the grid, never divides by zero, and skips an empty launch.
// CHECK: util.func public @main(%{{.*}}: !hal.buffer, %[[ROWS:.*]]: i32, %[[HEADS:.*]]: i32)
// CHECK: %[[DIVISOR:.*]] = arith.maxui %[[HEADS]]
// CHECK: %[[BLOCKS:.*]] = arith.divui %[[ROWS]], %[[DIVISOR]]
// CHECK: %[[ANY:.*]] = arith.cmpi ne, %[[BLOCKS]]
// CHECK: scf.if %[[ANY]]
// CHECK: %[[GRID:.*]] = arith.index_castui %[[BLOCKS]]
// CHECK: stream.cmd.dispatch @attncc_kernel_0::@attncc_kernel_0[%[[GRID]]]
"tile.kernel"() ({
  %rows = "tile.argument"() {kind = "dim", name = "S"} : () -> i32
  %heads = "tile.argument"() {kind = "dim", name = "H"} : () -> i32
  %blocks = arith.divui %rows, %heads : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%blocks, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "k"} : () -> ()

// -----

// The shape's attributes reach the function, and the plan asks for all the shared memory that is allocated.
// CHECK: no_pipeline workgroup_size = [384, 1, 1] subgroup_size = 32>
// CHECK: shared_bytes = 4096
// CHECK: func.func @attncc_kernel_0() attributes {nvvm.minctasm = 1 : i32,
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) {threads = 384, subgroup = 32, function_attributes = {"nvvm.minctasm" = 1 : i32}} : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %shared = memref.alloc() : memref<1024xf32, #gpu.address_space<workgroup>>
}) {name = "k"} : () -> ()

// -----

// Each kernel is an executable of its own, under a name of ours. They share the workspace and run in order.
// CHECK: hal.executable.source private @attncc_kernel_0 {
// CHECK-NOT: a user
// CHECK: hal.executable.source private @attncc_kernel_1 {
// CHECK-NOT: a user
// CHECK: @main(%[[X:.*]]: !hal.buffer, %{{.*}}: !hal.buffer) -> !hal.buffer
// CHECK: stream.cmd.dispatch @attncc_kernel_0
// CHECK: stream.cmd.dispatch @attncc_kernel_1
// CHECK: util.return %[[X]]
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %bytes = arith.constant 64 : i64
  "launch.shape"(%one, %bytes) : (i32, i64) -> ()
  %w = "launch.buffer"() {written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "a user's name"} : () -> ()
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %w = "launch.buffer"() {} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "a user's name"} : () -> ()

// -----

// Of 66 words, 62 stay constants beside the two that find the table. A set-up kernel writes the other four.
// CHECK: #hal.pipeline.layout<constants = 6,
// CHECK: #hal.pipeline.layout<constants = 64,
// CHECK: func.func @attncc_setup_0_0()
// CHECK-COUNT-4: memref.store
// CHECK: func.func @attncc_kernel_0()
// CHECK-COUNT-4: memref.load
// CHECK: stream.cmd.dispatch @attncc_setup_0_0
// CHECK: stream.cmd.dispatch @attncc_kernel_0
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %s0 = "tile.argument"() {kind = "stride", name = "x", axis = 0} : () -> i64
  %s1 = "tile.argument"() {kind = "stride", name = "x", axis = 1} : () -> i64
  %s2 = "tile.argument"() {kind = "stride", name = "x", axis = 2} : () -> i64
  %s3 = "tile.argument"() {kind = "stride", name = "x", axis = 3} : () -> i64
  %s4 = "tile.argument"() {kind = "stride", name = "x", axis = 4} : () -> i64
  %s5 = "tile.argument"() {kind = "stride", name = "x", axis = 5} : () -> i64
  %s6 = "tile.argument"() {kind = "stride", name = "x", axis = 6} : () -> i64
  %s7 = "tile.argument"() {kind = "stride", name = "x", axis = 7} : () -> i64
  %s8 = "tile.argument"() {kind = "stride", name = "x", axis = 8} : () -> i64
  %s9 = "tile.argument"() {kind = "stride", name = "x", axis = 9} : () -> i64
  %s10 = "tile.argument"() {kind = "stride", name = "x", axis = 10} : () -> i64
  %s11 = "tile.argument"() {kind = "stride", name = "x", axis = 11} : () -> i64
  %s12 = "tile.argument"() {kind = "stride", name = "x", axis = 12} : () -> i64
  %s13 = "tile.argument"() {kind = "stride", name = "x", axis = 13} : () -> i64
  %s14 = "tile.argument"() {kind = "stride", name = "x", axis = 14} : () -> i64
  %s15 = "tile.argument"() {kind = "stride", name = "x", axis = 15} : () -> i64
  %s16 = "tile.argument"() {kind = "stride", name = "x", axis = 16} : () -> i64
  %s17 = "tile.argument"() {kind = "stride", name = "x", axis = 17} : () -> i64
  %s18 = "tile.argument"() {kind = "stride", name = "x", axis = 18} : () -> i64
  %s19 = "tile.argument"() {kind = "stride", name = "x", axis = 19} : () -> i64
  %s20 = "tile.argument"() {kind = "stride", name = "x", axis = 20} : () -> i64
  %s21 = "tile.argument"() {kind = "stride", name = "x", axis = 21} : () -> i64
  %s22 = "tile.argument"() {kind = "stride", name = "x", axis = 22} : () -> i64
  %s23 = "tile.argument"() {kind = "stride", name = "x", axis = 23} : () -> i64
  %s24 = "tile.argument"() {kind = "stride", name = "x", axis = 24} : () -> i64
  %s25 = "tile.argument"() {kind = "stride", name = "x", axis = 25} : () -> i64
  %s26 = "tile.argument"() {kind = "stride", name = "x", axis = 26} : () -> i64
  %s27 = "tile.argument"() {kind = "stride", name = "x", axis = 27} : () -> i64
  %s28 = "tile.argument"() {kind = "stride", name = "x", axis = 28} : () -> i64
  %s29 = "tile.argument"() {kind = "stride", name = "x", axis = 29} : () -> i64
  %s30 = "tile.argument"() {kind = "stride", name = "x", axis = 30} : () -> i64
  %s31 = "tile.argument"() {kind = "stride", name = "x", axis = 31} : () -> i64
  %s32 = "tile.argument"() {kind = "stride", name = "x", axis = 32} : () -> i64
  %used = vector.from_elements %s0, %s1, %s2, %s3, %s4, %s5, %s6, %s7, %s8, %s9, %s10, %s11, %s12, %s13, %s14, %s15, %s16,
      %s17, %s18, %s19, %s20, %s21, %s22, %s23, %s24, %s25, %s26, %s27, %s28, %s29, %s30, %s31, %s32 : vector<33xi64>
}) {name = "k"} : () -> ()

// -----

// With the workspace, 34 buffers are two more than the CPU binds. A set-up kernel passes on their addresses.
// CHECK: symbol = "attncc_kernel_0", threads = 1 : i64, unbound = [{name = "t31", written = false}, {name = "t32", written = false}]
// CHECK: func.func @attncc_setup_0_0
// CHECK: %[[T31:.*]] = hal.interface.binding.subspan {{.*}} binding(0)
// CHECK: memref.extract_aligned_pointer_as_index %[[T31]]
// CHECK: func.func @attncc_kernel_0
// Both run from one command buffer.
// CHECK: stream.cmd.execute
// CHECK-NOT: stream.cmd.execute
// CHECK: stream.cmd.dispatch @attncc_setup_0_0
// CHECK-NOT: stream.cmd.execute
// CHECK: stream.cmd.dispatch @attncc_kernel_0
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %t0 = "launch.buffer"() {name = "t0"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t1 = "launch.buffer"() {name = "t1"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t2 = "launch.buffer"() {name = "t2"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t3 = "launch.buffer"() {name = "t3"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t4 = "launch.buffer"() {name = "t4"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t5 = "launch.buffer"() {name = "t5"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t6 = "launch.buffer"() {name = "t6"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t7 = "launch.buffer"() {name = "t7"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t8 = "launch.buffer"() {name = "t8"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t9 = "launch.buffer"() {name = "t9"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t10 = "launch.buffer"() {name = "t10"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t11 = "launch.buffer"() {name = "t11"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t12 = "launch.buffer"() {name = "t12"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t13 = "launch.buffer"() {name = "t13"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t14 = "launch.buffer"() {name = "t14"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t15 = "launch.buffer"() {name = "t15"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t16 = "launch.buffer"() {name = "t16"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t17 = "launch.buffer"() {name = "t17"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t18 = "launch.buffer"() {name = "t18"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t19 = "launch.buffer"() {name = "t19"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t20 = "launch.buffer"() {name = "t20"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t21 = "launch.buffer"() {name = "t21"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t22 = "launch.buffer"() {name = "t22"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t23 = "launch.buffer"() {name = "t23"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t24 = "launch.buffer"() {name = "t24"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t25 = "launch.buffer"() {name = "t25"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t26 = "launch.buffer"() {name = "t26"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t27 = "launch.buffer"() {name = "t27"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t28 = "launch.buffer"() {name = "t28"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t29 = "launch.buffer"() {name = "t29"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t30 = "launch.buffer"() {name = "t30"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t31 = "launch.buffer"() {name = "t31"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %t32 = "launch.buffer"() {name = "t32"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} tile.kernel: needs one launch.shape, at its top level
"tile.kernel"() ({
  %one = arith.constant 1 : i32
}) {name = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} tile.iota: is not lowered yet
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %rows = "tile.iota"() {axis = 0} : () -> tensor<8x1xi32>
}) {name = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} memref.load: the host cannot compute this
"tile.kernel"() ({
  %none = arith.constant 0 : i64
  %x = "launch.buffer"() {name = "x"} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
  %zero = arith.constant 0 : index
  %blocks = memref.load %x[%zero] : memref<?xi32, #hal.descriptor_type<storage_buffer>>
  "launch.shape"(%blocks, %none) : (i32, i64) -> ()
}) {name = "k"} : () -> ()

// -----

// A kernel with calls is built once, and dispatched for each with that call's tensors and parameters.
// CHECK: hal.executable.source private @attncc_kernel_0
// CHECK-NOT: hal.executable.source private
// CHECK: @main(%{{.*}}: !hal.buffer, %{{.*}}: !hal.buffer) -> (!hal.buffer, !hal.buffer)
// CHECK: %[[SEVEN:.*]] = arith.constant 7 : i32
// CHECK: %[[NINE:.*]] = arith.constant 9 : i32
// CHECK: stream.cmd.execute once with({{.*}} as %[[X:[a-z0-9]+]]: {{.*}} as %[[Y:[a-z0-9]+]]:
// CHECK: stream.cmd.dispatch @attncc_kernel_0::@attncc_kernel_0[{{.*}}](%[[SEVEN]],
// CHECK-NEXT: rw %[[X]][
// CHECK: stream.cmd.dispatch @attncc_kernel_0::@attncc_kernel_0[{{.*}}](%[[NINE]],
// CHECK-NEXT: rw %[[Y]][
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %place = "launch.argument"() {kind = "parameter", name = "0"} : () -> i64
  %used = arith.trunci %place : i64 to i32
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "k"} : () -> ()
"launch.call"() ({
  %place = arith.constant 7 : i64
  "launch.parameters"(%place) : (i64) -> ()
}) {kernel = "k"} : () -> ()
"launch.call"() ({
  %place = arith.constant 9 : i64
  "launch.parameters"(%place) : (i64) -> ()
}) {kernel = "k", replaced = ["x"], tensors = ["y"]} : () -> ()

// -----

// The interrupt flag's address comes from a global, and is no argument of main.
// CHECK: util.global private mutable @interrupt = 0 : i64
// CHECK: util.func public @set_interrupt(
// CHECK: util.func public @main(%{{[a-z0-9]+}}: !hal.buffer) ->
// CHECK: util.global.load @interrupt
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %none = arith.constant 0 : i64
  "launch.shape"(%one, %none) : (i32, i64) -> ()
  %flag = "launch.argument"() {kind = "interrupt"} : () -> i64
  %used = arith.trunci %flag : i64 to i32
  %x = "launch.buffer"() {name = "x", written = true} : () -> memref<?xi32, #hal.descriptor_type<storage_buffer>>
}) {name = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} there is no earlier kernel 'k'
"launch.call"() ({
  "launch.parameters"() : () -> ()
}) {kernel = "k"} : () -> ()

// -----

// CHECK: Error: {{.*}} needs a launch.call that gives its parameter 0
"tile.kernel"() ({
  %one = arith.constant 1 : i32
  %bytes = "launch.argument"() {kind = "parameter", name = "0"} : () -> i64
  "launch.shape"(%one, %bytes) : (i32, i64) -> ()
}) {name = "k"} : () -> ()
