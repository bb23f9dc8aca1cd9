// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{axis must be 0 or 1, found 2}}
    %0 = "tile.pick"(%t) {axis = 2, group = 2, member = 0} : (tensor<8x8xi32>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{cannot cut 8 into runs of 3}}
    %0 = "tile.pick"(%t) {axis = 1, group = 3, member = 0} : (tensor<8x8xi32>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{cannot cut 8 into runs of 16}}
    %0 = "tile.pick"(%t) {axis = 1, group = 16, member = 0} : (tensor<8x8xi32>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{has no member 4 in a run of 4}}
    %0 = "tile.pick"(%t) {axis = 1, group = 4, member = 4} : (tensor<8x8xi32>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{cannot make 8x4 from 8x8}}
    %0 = "tile.pick"(%t) {axis = 1, group = 4, member = 0} : (tensor<8x8xi32>) -> tensor<8x4xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
    // expected-error @below {{the source must be}}
    %0 = "tile.load_part"(%t) {offsets = array<i64: 0, 0>} : (tensor<8x8xi32>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<8x8xi32>>
    // expected-error @below {{needs two offsets, found 1}}
    %0 = "tile.load_part"(%s) {offsets = array<i64: 0>} : (!tile.shared<tensor<8x8xi32>>) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<8x8xi32>>
    // expected-error @below {{cannot take 4 of 8 from offset 2}}
    %0 = "tile.load_part"(%s) {offsets = array<i64: 0, 2>} : (!tile.shared<tensor<8x8xi32>>) -> tensor<8x4xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
