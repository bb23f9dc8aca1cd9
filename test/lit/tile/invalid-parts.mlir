// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{the source must be a shared tile}}
    %0 = "tile.load_part"(%t) {offsets = array<i64: 0, 0>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32>>
    // expected-error @below {{element types must agree, found f32 and f16}}
    %0 = "tile.load_part"(%s) {offsets = array<i64: 0, 0>} : (!tile.shared<tensor<16x8xf32>>) -> tensor<8x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32>>
    // expected-error @below {{needs two offsets, found 1}}
    %0 = "tile.load_part"(%s) {offsets = array<i64: 0>} : (!tile.shared<tensor<16x8xf32>>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32>>
    // expected-error @below {{cannot take 8 of 16 from offset 4}}
    %0 = "tile.load_part"(%s) {offsets = array<i64: 4, 0>} : (!tile.shared<tensor<16x8xf32>>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{axis must be 0 or 1, found 2}}
    %0 = "tile.pick"(%t) {axis = 2, group = 4, member = 0} : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 4x8 from 16x8}}
    %0 = "tile.pick"(%t) {axis = 0, group = 4, member = 0} : (tensor<16x8xf32>) -> tensor<4x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot cut 8 into runs of 16}}
    %0 = "tile.pick"(%t) {axis = 1, group = 16, member = 0} : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{has no member 4 in a run of 4}}
    %0 = "tile.pick"(%t) {axis = 1, group = 4, member = 4} : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#warps = #tile.registers<array<i64: 2>, array<i64: 4, 8, 16, 32, 64>, array<i64: 1>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #warps>
    // expected-error @below {{the source has the wrong layout}}
    %0 = "tile.pick"(%t) {axis = 1, group = 4, member = 0} : (tensor<16x8xf32, #warps>) -> tensor<16x8xf32, #warps>
  }) {sym_name = "k", warps = 2, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{needs a tile of f32, found tensor<8x8xi32>}}
    "tile.schedule_barrier"(%t) : (tensor<8x8xi32>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32>>
    // expected-error @below {{cannot spread tensor<4x4xf32> over the rows of}}
    %0 = "tile.load_strided"(%s) {member = 0} : (!tile.shared<tensor<16x8xf32>>) -> tensor<4x4xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32>>
    %t = arith.constant dense<0.0> : tensor<4x8xf32>
    // expected-error @below {{has no member 4 in a run of 4}}
    "tile.store_strided"(%t, %s) {member = 4} : (tensor<4x8xf32>, !tile.shared<tensor<16x8xf32>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
