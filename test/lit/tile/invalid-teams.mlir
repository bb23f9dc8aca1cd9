// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{must share out the kernel's 8 warps, found 3 x 4}}
    "tile.teams"() ({
    ^bb0(%team: i32):
    }) {count = 3, warps = 4} : () -> ()
  }) {sym_name = "k", warps = 8} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{must end the workgroup, under branches only}}
    "tile.teams"() ({
    ^bb0(%team: i32):
    }) {count = 2, warps = 4} : () -> ()
    %zero = arith.constant 0 : i32
  }) {sym_name = "k", warps = 8} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{with a producer must have a count of 1}}
    "tile.teams"() ({
    ^bb0(%team: i32):
    }) {count = 2, warps = 4, producer_registers = 24} : () -> ()
  }) {sym_name = "k", warps = 16} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{has teams, and so only scalars outside them, found 'tile.alloc'}}
  "tile.kernel"() ({
  ^bb0:
    %shared = "tile.alloc"() : () -> !tile.shared<tensor<8x8xf16>>
    "tile.teams"() ({
    ^bb0(%team: i32):
    }) {count = 2, warps = 4} : () -> ()
  }) {sym_name = "k", warps = 8} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%flags: memref<?xi32>):
    %zero = arith.constant 0 : i32
    // expected-error @below {{is not available on sm_80}}
    "tile.raise_flag"(%flags, %zero) : (memref<?xi32>, i32) -> ()
  }) {sym_name = "k", warps = 8} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%flags: memref<?xf32>):
    %zero = arith.constant 0 : i32
    // expected-error @below {{needs a contiguous vector of i32, found memref<?xf32>}}
    "tile.await_flag"(%flags, %zero) : (memref<?xf32>, i32) -> ()
  }) {sym_name = "k", warps = 8} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x96xf16>):
    %zero = arith.constant 0 : i32
    %box = "tile.view"(%x, %zero, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x96xf16>, i32, i32) -> !tile.box<tensor<8x64xf16>>
    // expected-error @below {{needs a box of whole lines of 128 bytes}}
    "tile.discard"(%box) : (!tile.box<tensor<8x64xf16>>) -> ()
  }) {sym_name = "k", warps = 8} : () -> ()
}
