// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    // expected-error @below {{cannot fill tensor<8x8xf32> with i32}}
    %0 = "tile.splat"(%n) : (i32) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{axis must be 0 or 1, found 2}}
    %0 = "tile.iota"() {axis = 2} : () -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{gives i32, found tensor<8x8xf32>}}
    %0 = "tile.iota"() {axis = 0} : () -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    // expected-error @below {{the source must be a register tile, found i32}}
    %0 = "tile.broadcast"(%n) : (i32) -> tensor<8x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{element types must agree, found f32 and f16}}
    %0 = "tile.broadcast"(%t) : (tensor<16x8xf32>) -> tensor<16x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{needs a layout on both tiles or on neither}}
    %0 = "tile.convert"(%t) : (tensor<16x8xf32>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 16x16 from 16x8}}
    %0 = "tile.broadcast"(%t) : (tensor<16x8xf32>) -> tensor<16x16xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#copies = #tile.registers<array<i64: 1, 2, 4, 8>, array<i64: 0, 0, 0, 0, 0>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x1xf32, #copies>
    // expected-error @below {{the source has the wrong layout}}
    %0 = "tile.broadcast"(%t) : (tensor<16x1xf32, #copies>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{kind must be one of sum, max, min, found 'product'}}
    %0 = "tile.reduce"(%t) {kind = "product", axis = 1} : (tensor<16x8xf32>) -> tensor<16x1xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{axis must be 0 or 1, found -1}}
    %0 = "tile.reduce"(%t) {kind = "sum", axis = -1} : (tensor<16x8xf32>) -> tensor<16x1xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 1x8 from 16x8}}
    %0 = "tile.reduce"(%t) {kind = "sum", axis = 1} : (tensor<16x8xf32>) -> tensor<1x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#column = #tile.registers<array<i64>, array<i64: 0, 1, 2, 4, 8>, array<i64>>
#warps = #tile.registers<array<i64: 2>, array<i64: 4, 8, 16, 32, 64>, array<i64: 1>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #warps>
    // expected-error @below {{the source has the wrong layout}}
    %0 = "tile.reduce"(%t) {kind = "sum", axis = 1} : (tensor<16x8xf32, #warps>) -> tensor<16x1xf32, #column>
  }) {sym_name = "k", warps = 2, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#copies = #tile.registers<array<i64: 1, 2, 4, 8>, array<i64: 0, 0, 0, 0, 0>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.reduce"(%t) {kind = "sum", axis = 1} : (tensor<16x8xf32, #rows>) -> tensor<16x1xf32, #copies>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 32x8 from 16x8}}
    %0 = "tile.fold"(%t) : (tensor<16x8xf32>) -> tensor<32x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 8x4 from 16x8}}
    %0 = "tile.fold"(%t) : (tensor<16x8xf32>) -> tensor<8x4xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#copies = #tile.registers<array<i64: 1, 2, 4, 8>, array<i64: 0, 0, 0, 0, 0>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.fold"(%t) : (tensor<16x8xf32, #rows>) -> tensor<2x8xf32, #copies>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{axis must be 0 or 1, found 2}}
    %0 = "tile.scan"(%t) {axis = 2} : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 16x1 from 16x8}}
    %0 = "tile.scan"(%t) {axis = 1} : (tensor<16x8xf32>) -> tensor<16x1xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#other = #tile.registers<array<i64: 32, 64>, array<i64: 1, 2, 4, 8, 16>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.scan"(%t) {axis = 1} : (tensor<16x8xf32, #rows>) -> tensor<16x8xf32, #other>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0> : tensor<16x8xi1>
    // expected-error @below {{combines numbers, found i1}}
    %0 = "tile.reduce"(%t) {kind = "sum", axis = 1} : (tensor<16x8xi1>) -> tensor<16x1xi1>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0> : tensor<16x8xi1>
    // expected-error @below {{combines numbers, found i1}}
    %0 = "tile.fold"(%t) : (tensor<16x8xi1>) -> tensor<8x8xi1>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0> : tensor<16x8xi1>
    // expected-error @below {{combines numbers, found i1}}
    %0 = "tile.scan"(%t) {axis = 1} : (tensor<16x8xi1>) -> tensor<16x8xi1>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{needs two offsets, found 1}}
    %0 = "tile.slice"(%t) {offsets = array<i64: 0>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot take 8 of 16 from offset 4}}
    %0 = "tile.slice"(%t) {offsets = array<i64: 4, 0>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot take 8 of 8 from offset 8}}
    %0 = "tile.slice"(%t) {offsets = array<i64: 0, 8>} : (tensor<16x8xf32>) -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#half = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 0>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{the source has the wrong layout}}
    %0 = "tile.slice"(%t) {offsets = array<i64: 8, 0>} : (tensor<16x8xf32, #rows>) -> tensor<8x8xf32, #half>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs one or more parts of one type}}
    %0 = "tile.concat"() {axis = 0, operandSegmentSizes = array<i32: 0>} : () -> tensor<8x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    %u = arith.constant dense<0.0> : tensor<8x8xf32>
    // expected-error @below {{needs one or more parts of one type}}
    %0 = "tile.concat"(%t, %u) {axis = 0, operandSegmentSizes = array<i32: 2>}
      : (tensor<16x8xf32>, tensor<8x8xf32>) -> tensor<32x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{element types must agree, found f32 and i32}}
    %0 = "tile.concat"(%t, %t) {axis = 0, operandSegmentSizes = array<i32: 2>}
      : (tensor<16x8xf32>, tensor<16x8xf32>) -> tensor<32x8xi32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{gives 16x16, found tensor<32x8xf32>}}
    %0 = "tile.concat"(%t, %t) {axis = 1, operandSegmentSizes = array<i32: 2>}
      : (tensor<16x8xf32>, tensor<16x8xf32>) -> tensor<32x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#half = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 0>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<8x8xf32, #half>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.concat"(%t, %t) {axis = 0, operandSegmentSizes = array<i32: 2>}
      : (tensor<8x8xf32, #half>, tensor<8x8xf32, #half>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{the result must be a register tile}}
    %0 = "tile.transpose"(%t) : (tensor<16x8xf32>) -> !tile.shared<tensor<8x16xf32>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{must swap the extents, found tensor<16x8xf32>}}
    %0 = "tile.transpose"(%t) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.transpose"(%t) : (tensor<16x8xf32, #rows>) -> tensor<8x16xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32, #plain>>
    // expected-error @below {{must keep every offset}}
    %0 = "tile.transpose"(%s) : (!tile.shared<tensor<16x8xf32, #plain>>) -> !tile.shared<tensor<8x16xf32, #plain>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{cannot make 8x16 from 16x8}}
    %0 = "tile.convert"(%t) : (tensor<16x8xf32>) -> tensor<8x16xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#reversed = #tile.registers<array<i64: 1, 2>, array<i64: 64, 32, 16, 8, 4>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{needs a trip through shared memory}}
    %0 = "tile.convert"(%t) : (tensor<16x8xf32, #rows>) -> tensor<16x8xf32, #reversed>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
