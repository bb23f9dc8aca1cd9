// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{the result must be a ring}}
    %0 = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.shared<tensor<8x8xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{depth must be at least 1, found 0}}
    %0 = "tile.ring"() {depth = 0, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    scf.for %i = %n to %n step %n : i32 {
      // expected-error @below {{must stand directly in its kernel}}
      %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    }
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    // expected-error @below {{needs the result of a 'tile.ring', found i32}}
    "tile.release"(%n) : (i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{needs produce, consume and release to follow in turn in one block}}
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{needs produce, consume and release to follow in turn in one block}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{needs the slot as its body's one argument}}
    "tile.produce"(%ring) ({
      "tile.fence"() : () -> ()
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{a slot must be a shared tile}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: tensor<8x8xf16>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{which does not fit tensor<8x8xf16>}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<16x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<16x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{which does not fit tensor<8x8xf16>}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xbf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xbf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{has a slot of another type than its consume}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<4x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    %inner = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
      // expected-error @below {{cannot stand inside another produce}}
      "tile.produce"(%inner) ({
      ^bb0(%own: !tile.shared<tensor<8x8xf16>>):
      }) : (!tile.queue<tensor<8x8xf16>>) -> ()
      %1 = "tile.consume"(%inner) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
      "tile.release"(%inner) : (!tile.queue<tensor<8x8xf16>>) -> ()
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{has its slot used after the release}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
    %1 = "tile.load"(%0) : (!tile.shared<tensor<8x8xf16>>) -> tensor<8x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<16x16xf16>>
    // expected-error @below {{has its slot used after the release}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<16x16xf16>>):
    }) : (!tile.queue<tensor<16x16xf16>>) -> ()
    %s = "tile.consume"(%ring) : (!tile.queue<tensor<16x16xf16>>) -> !tile.shared<tensor<16x16xf16>>
    %0 = "tile.mma"(%s, %s) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<16x16xf16>>, !tile.shared<tensor<16x16xf16>>) -> tensor<16x16xf32>
    "tile.release"(%ring) : (!tile.queue<tensor<16x16xf16>>) -> ()
    %1 = "tile.wait"(%0) : (tensor<16x16xf32>) -> tensor<16x16xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{has its ring used again before the release}}
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
    }) : (!tile.queue<tensor<8x8xf16>>) -> ()
    scf.for %i = %n to %n step %n : i32 {
      "tile.produce"(%ring) ({
      ^bb0(%slot: !tile.shared<tensor<8x8xf16>>):
      }) : (!tile.queue<tensor<8x8xf16>>) -> ()
      %1 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
      "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
    }
    %0 = "tile.consume"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> !tile.shared<tensor<8x8xf16>>
    "tile.release"(%ring) : (!tile.queue<tensor<8x8xf16>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
