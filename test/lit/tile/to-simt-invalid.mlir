// RUN: trilith-opt %s --split-input-file --verify-diagnostics --tile-to-simt

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{has no offset: run tile-allocate first}}
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32, #plain>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{has no counterpart in the simt dialect}}
    %0 = math.tanh %t : tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x8xf16>>
    %s = "tile.alloc"() {offset = 0} : () -> !tile.shared<tensor<16x8xf16, #plain>>
    // expected-error @below {{must be scheduled away before tile-to-simt}}
    "tile.copy"(%box, %s) : (!tile.box<tensor<16x8xf16>>, !tile.shared<tensor<16x8xf16, #plain>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#result = #tile.registers<array<i64: 1, 64>, array<i64: 2, 4, 8, 16, 32>, array<i64: 128, 256>>
#group = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64: 256, 512>>
#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<64x16xf16, #group>
    %b = "tile.alloc"() {offset = 0} : () -> !tile.shared<tensor<16x8xf16, #plain>>
    // expected-error @below {{needs rows of at least 16 elements in shared memory, found 8}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x16xf16, #group>, !tile.shared<tensor<16x8xf16, #plain>>) -> tensor<64x8xf32, #result>
    %1 = "tile.wait"(%0) : (tensor<64x8xf32, #result>) -> tensor<64x8xf32, #result>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
