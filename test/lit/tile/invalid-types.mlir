// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{the result must be a register tile, found i32}}
    %0 = "tile.iota"() {axis = 0} : () -> i32
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{must have extents that are powers of two}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<?x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{must hold i1, i32, i64, f16, bf16, f32, found tensor<8x8xf64>}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<8x8xf64>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{must have two dimensions, found tensor<8xi32>}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#twice = #tile.registers<array<i64: 1, 2>, array<i64: 4, 4, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{has a layout that does not cover each element once}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<16x8xi32, #twice>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#repeats = #tile.offsets<array<i64: 1, 1, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{has a layout that does not cover each element once}}
    %0 = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf16, #repeats>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{cannot keep i1 in shared memory}}
    %0 = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<8x8xi1>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs a register layout}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<16x8xi32, #plain>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs a shared layout}}
    %0 = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf16, #rows>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{the result must be a shared tile, found tensor<8x8xf16>}}
    %0 = "tile.alloc"() {offset = -1} : () -> tensor<8x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{must have extents that are powers of two, found !tile.shared<f16>}}
    %0 = "tile.alloc"() {offset = -1} : () -> !tile.shared<f16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
