// RUN: trilith-opt %s --split-input-file --verify-diagnostics --tile-allocate

module attributes {trilith.target = "sm_75"} {
  // expected-error @below {{needs 131072 bytes of shared memory, and sm_75 has 65536}}
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<256x128xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    // expected-error @below {{gives shared memory that cannot be traced: run tile-pipeline first}}
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    %1 = "tile.load"(%0) : (!tile.shared<tensor<8x8xf16>>) -> tensor<8x8xf16>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
