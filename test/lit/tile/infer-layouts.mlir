// RUN: trilith-opt %s --tile-infer-layouts --split-input-file --pretty | filecheck %s

// CHECK-DAG: #[[REGISTERS0:[a-z0-9]+]] = #tile.registers<array<i64: 1, 2, 4, 256, 512>, array<i64: 8, 16, 32, 64, 128>, array<i64>>
// CHECK-DAG: #[[OFFSETS1:[a-z0-9]+]] = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
// CHECK-DAG: #[[REGISTERS2:[a-z0-9]+]] = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64>>
// CHECK-DAG: #[[REGISTERS3:[a-z0-9]+]] = #tile.registers<array<i64: 1, 64>, array<i64: 2, 4, 8, 16, 32>, array<i64>>
// CHECK-DAG: #[[REGISTERS4:[a-z0-9]+]] = #tile.registers<array<i64: 8>, array<i64: 0, 0, 1, 2, 4>, array<i64>>
// CHECK-DAG: #[[REGISTERS5:[a-z0-9]+]] = #tile.registers<array<i64: 1, 2, 4, 256>, array<i64: 8, 16, 32, 64, 128>, array<i64>>
// CHECK-DAG: #[[REGISTERS6:[a-z0-9]+]] = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_80"} {
  // With no product, neighbouring lanes take neighbouring runs of 16 bytes. Shared tiles are swizzled.
  // CHECK-LABEL: tile.kernel @coalesced
  // CHECK: tile.load{{.*}} : tensor<16x64xf16, #[[REGISTERS0]]>
  // CHECK: tile.alloc{{.*}} #[[OFFSETS1]]
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    %t = "tile.load"(%box) : (!tile.box<tensor<16x64xf16>>) -> tensor<16x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16>>
    "tile.store"(%t, %s) : (tensor<16x64xf16>, !tile.shared<tensor<16x64xf16>>) -> ()
  }) {sym_name = "coalesced", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A product's layouts spread to its loads, and through elementwise ops and reductions to its users.
  // CHECK-LABEL: tile.kernel @from_a_product
  // CHECK: tile.load{{.*}} : tensor<16x16xf16, #[[REGISTERS2]]>
  // CHECK-NOT: tile.convert
  // CHECK: math.exp2 {{.*}} : tensor<16x8xf32, #[[REGISTERS3]]>
  // CHECK-NEXT: tile.reduce{{.*}} : tensor<16x1xf32, #[[REGISTERS4]]>
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x16xf16>>
    %a = "tile.load"(%box) : (!tile.box<tensor<16x16xf16>>) -> tensor<16x16xf16>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf16>>
    %started = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, !tile.shared<tensor<16x8xf16>>) -> tensor<16x8xf32>
    %c = "tile.wait"(%started) : (tensor<16x8xf32>) -> tensor<16x8xf32>
    %weights = math.exp2 %c : tensor<16x8xf32>
    %sums = "tile.reduce"(%weights) {kind = "sum", axis = 1} : (tensor<16x8xf32>) -> tensor<16x1xf32>
  }) {sym_name = "from_a_product", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A conversion within each warp stays, and leaves each lane runs of 8 halves.
  // CHECK-LABEL: tile.kernel @shuffled
  // CHECK: tile.convert{{.*}} : tensor<16x32xf16, #[[REGISTERS5]]>
  // CHECK-NOT: tile.alloc
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %a = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16>>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x32xf16>>
    %started = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<16x16xf16>>, !tile.shared<tensor<16x32xf16>>) -> tensor<16x32xf32>
    %c = "tile.wait"(%started) : (tensor<16x32xf32>) -> tensor<16x32xf32>
    %half = arith.truncf %c : tensor<16x32xf32> to tensor<16x32xf16>
    %wide = "tile.convert"(%half) : (tensor<16x32xf16>) -> tensor<16x32xf16>
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x32xf16>>
    "tile.store"(%wide, %box) : (tensor<16x32xf16>, !tile.box<tensor<16x32xf16>>) -> ()
  }) {sym_name = "shuffled", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // Data that must change warps goes through shared memory.
  // CHECK-LABEL: tile.kernel @staged
  // CHECK: %[[STAGE:.*]] = tile.alloc
  // CHECK-NEXT: %[[TURNED:.*]] = tile.transpose source=%[[STAGE]] :
  // CHECK-NEXT: tile.store value=%t, destination=%[[TURNED]]
  // CHECK-NEXT: tile.load source=%[[STAGE]]
  // CHECK: arith.addf
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    %t = "tile.load"(%box) : (!tile.box<tensor<64x64xf16>>) -> tensor<64x64xf16>
    %turned = "tile.transpose"(%t) : (tensor<64x64xf16>) -> tensor<64x64xf16>
    %sum = arith.addf %t, %turned : tensor<64x64xf16>
  }) {sym_name = "staged", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A formula in coordinates is built again in each user's layout, and never converted.
  // CHECK-LABEL: tile.kernel @formula
  // CHECK-NOT: tile.convert
  // CHECK: tile.iota{{.*}} #[[REGISTERS6]]>
  // CHECK-NEXT: tile.store
  // CHECK-NOT: tile.convert
  // CHECK: tile.iota{{.*}} #[[REGISTERS3]]>
  // CHECK-NEXT: tile.scatter
  "tile.kernel"() ({
  ^bb0(%floats: memref<?xf32>):
    %places = "tile.iota"() {axis = 1} : () -> tensor<16x8xi32>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xi32>>
    "tile.store"(%places, %s) : (tensor<16x8xi32>, !tile.shared<tensor<16x8xi32>>) -> ()
    %a = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16>>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf16>>
    %started = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<16x16xf16>>, !tile.shared<tensor<16x8xf16>>) -> tensor<16x8xf32>
    %c = "tile.wait"(%started) : (tensor<16x8xf32>) -> tensor<16x8xf32>
    "tile.scatter"(%floats, %places, %c) : (memref<?xf32>, tensor<16x8xi32>, tensor<16x8xf32>) -> ()
  }) {sym_name = "formula", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  // An MFMA result is the next product's A as it lies: only the order of k changes.
  // CHECK-LABEL: tile.kernel @chained
  // CHECK: %[[A:.*]] = arith.truncf
  // CHECK-NEXT: tile.mma a=%[[A]]
  "tile.kernel"() ({
    %q = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x32xf16>>
    %k = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<32x32xf16>>
    %first = "tile.mma"(%q, %k) {instruction = "mfma_16x16x32", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<16x32xf16>>, !tile.shared<tensor<32x32xf16>>) -> tensor<16x32xf32>
    %scores = "tile.wait"(%first) : (tensor<16x32xf32>) -> tensor<16x32xf32>
    %a = arith.truncf %scores : tensor<16x32xf32> to tensor<16x32xf16>
    %second = "tile.mma"(%a, %k) {instruction = "mfma_16x16x32", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x32xf16>, !tile.shared<tensor<32x32xf16>>) -> tensor<16x32xf32>
    %sums = "tile.wait"(%second) : (tensor<16x32xf32>) -> tensor<16x32xf32>
  }) {sym_name = "chained", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // wgmma takes from shared memory an A that its loop does not change.
  // CHECK-LABEL: tile.kernel @unchanging_a
  // CHECK: %[[A:.*]] = tile.alloc{{.*}}tensor<64x16xf16
  // CHECK: tile.mma a=%[[A]]
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x16xf16>>
    %a = "tile.load"(%box) : (!tile.box<tensor<64x16xf16>>) -> tensor<64x16xf16>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16>>
    scf.for %i = %n to %n step %n : i32 {
      %started = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
        : (tensor<64x16xf16>, !tile.shared<tensor<16x16xf16>>) -> tensor<64x16xf32>
      %c = "tile.wait"(%started) : (tensor<64x16xf32>) -> tensor<64x16xf32>
    }
  }) {sym_name = "unchanging_a", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
