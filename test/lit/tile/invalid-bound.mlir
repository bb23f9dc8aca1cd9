// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<true> : tensor<64x1xi1>
    // expected-error @below {{gives the i1 or i32 that its source holds}}
    %b = "tile.bound"(%t) : (tensor<64x1xi1>) -> i32
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<true> : tensor<64x1xi1>
    // expected-error @below {{cannot be used by 'arith.extui'}}
    %b = "tile.bound"(%t) : (tensor<64x1xi1>) -> i1
    %n = arith.extui %b : i1 to i32
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<true> : tensor<64x1xi1>
    // expected-error @below {{cannot decide whether 'tile.barrier' runs}}
    %b = "tile.bound"(%t) : (tensor<64x1xi1>) -> i1
    scf.if %b {
      "tile.barrier"() {within_warp = false} : () -> ()
    }
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<true> : tensor<64x1xi1, #tile.registers<array<i64>, array<i64: 1, 2, 4, 8, 0>, array<i64: 16, 32>>>
    %x = arith.constant dense<0> : tensor<64x1xi32, #tile.registers<array<i64>, array<i64: 1, 2, 4, 8, 0>, array<i64: 32, 16>>>
    // expected-error @below {{needs its rows in the same warps}}
    %b = "tile.bound"(%t) : (tensor<64x1xi1, #tile.registers<array<i64>, array<i64: 1, 2, 4, 8, 0>, array<i64: 16, 32>>>) -> i1
    %y = arith.select %b, %x, %x : tensor<64x1xi32, #tile.registers<array<i64>, array<i64: 1, 2, 4, 8, 0>, array<i64: 32, 16>>>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
