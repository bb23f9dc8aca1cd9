// RUN: trilith-opt %s --split-input-file --verify-diagnostics --tile-infer-layouts

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<8x8xf16>>
    // expected-error @below {{can carry only scalars and register tiles}}
    %0 = scf.for %i = %n to %n step %n iter_args(%carried = %s) -> (!tile.shared<tensor<8x8xf16>>) : i32 {
      scf.yield %carried : !tile.shared<tensor<8x8xf16>>
    }
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
