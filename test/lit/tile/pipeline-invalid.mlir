// RUN: trilith-opt %s --split-input-file --verify-diagnostics --tile-infer-layouts --tile-pipeline

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{has a producer that depends on what its consumers compute}}
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<16x64xf16>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    %t = "tile.load"(%box) : (!tile.box<tensor<16x64xf16>>) -> tensor<16x64xf16>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<16x64xf16>>):
      "tile.store"(%t, %slot) : (tensor<16x64xf16>, !tile.shared<tensor<16x64xf16>>) -> ()
    }) : (!tile.queue<tensor<16x64xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> !tile.shared<tensor<16x64xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{has a producer that reads a buffer which the kernel writes}}
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<16x64xf16>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<16x64xf16>>):
      "tile.copy"(%box, %slot) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16>>) -> ()
    }) : (!tile.queue<tensor<16x64xf16>>) -> ()
    %s = "tile.consume"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> !tile.shared<tensor<16x64xf16>>
    %taken = "tile.load"(%s) : (!tile.shared<tensor<16x64xf16>>) -> tensor<16x64xf16>
    "tile.release"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> ()
    "tile.store"(%taken, %box) : (tensor<16x64xf16>, !tile.box<tensor<16x64xf16>>) -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<16x64xf16>>
    %outer = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<16x64xf16>>):
      // expected-error @below {{runs on the producer's warps, and so cannot use the consumers' shared tiles}}
      %t = "tile.load"(%outer) : (!tile.shared<tensor<16x64xf16>>) -> tensor<16x64xf16>
      "tile.store"(%t, %slot) : (tensor<16x64xf16>, !tile.shared<tensor<16x64xf16>>) -> ()
    }) : (!tile.queue<tensor<16x64xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> !tile.shared<tensor<16x64xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}
