// RUN: trilith-opt %s --split-input-file --verify-diagnostics --tile-synchronize

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{has no offset: run tile-allocate first}}
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32, #plain>>
    %0 = "tile.load"(%s) : (!tile.shared<tensor<16x8xf32, #plain>>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
