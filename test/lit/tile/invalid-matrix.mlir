// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant 0.0 : f16
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{a must be a register tile or a shared tile, found f16}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (f16, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xbf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{element types must agree, found bf16 and f16}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xbf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x32xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{cannot multiply 16x32 by 16x8 into tensor<16x8xf32>}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x32xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{cannot multiply 16x16 by 16x8 into tensor<16x8xf16>}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf16>
    %1 = "tile.wait"(%0) : (tensor<16x8xf16>) -> tensor<16x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{needs an accumulator of the result's type}}
    %0 = "tile.mma"(%a, %b, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (tensor<16x16xf16>, tensor<16x8xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{on sm_80 takes one of ['fma', 'mma_f32', 'm16n8k16', 'm16n8k8'], found 'wgmma'}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xbf16>
    %b = arith.constant dense<0.0> : tensor<16x8xbf16>
    // expected-error @below {{with m16n8k8 on sm_75 takes f16, found bf16}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k8", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xbf16>, tensor<16x8xbf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{with fma on sm_90a takes f32, found f16}}
    %0 = "tile.mma"(%a, %b) {instruction = "fma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{cannot split 4 warps 2 ways for wgmma}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 2, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{cannot split 4 warps 3 ways for m16n8k16}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 3, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{needs m, n, k of at least (32, 8, 16), found (16, 8, 16)}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 2, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<64x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x512xf16>
    // expected-error @below {{takes at most 256 columns in a warpgroup}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x16xf16>, tensor<16x512xf16>) -> tensor<64x512xf32>
    %1 = "tile.wait"(%0) : (tensor<64x512xf32>) -> tensor<64x512xf32>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{has its result used before a wait in its block}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %1 = arith.addf %0, %0 : tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{has its result used before a wait in its block}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    scf.for %i = %n to %n step %n : i32 {
      %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
    }
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#a = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64>>
#b = #tile.registers<array<i64: 8, 64>, array<i64: 16, 32, 1, 2, 4>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16, #a>
    %b = arith.constant dense<0.0> : tensor<16x8xf16, #b>
    // expected-error @below {{the result has the wrong layout}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16, #a>, tensor<16x8xf16, #b>) -> tensor<16x8xf32, #rows>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32, #rows>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#c = #tile.registers<array<i64: 1, 64>, array<i64: 2, 4, 8, 16, 32>, array<i64>>
#wide = #tile.registers<array<i64: 1, 2, 4>, array<i64: 8, 16, 32, 64, 128>, array<i64>>
#b = #tile.registers<array<i64: 8, 64>, array<i64: 16, 32, 1, 2, 4>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16, #wide>
    %b = arith.constant dense<0.0> : tensor<16x8xf16, #b>
    // expected-error @below {{a has the wrong layout}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16, #wide>, tensor<16x8xf16, #b>) -> tensor<16x8xf32, #c>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32, #c>) -> tensor<16x8xf32, #c>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
#c = #tile.registers<array<i64: 1, 64>, array<i64: 2, 4, 8, 16, 32>, array<i64>>
#a = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16, #a>
    %b = arith.constant dense<0.0> : tensor<16x8xf16, #rows>
    // expected-error @below {{b has the wrong layout}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16, #a>, tensor<16x8xf16, #rows>) -> tensor<16x8xf32, #c>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32, #c>) -> tensor<16x8xf32, #c>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#c = #tile.registers<array<i64: 1, 64>, array<i64: 2, 4, 8, 16, 32>, array<i64>>
#a = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64>>
#b = #tile.registers<array<i64: 8, 64>, array<i64: 16, 32, 1, 2, 4>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf32, #a>
    %b = arith.constant dense<0.0> : tensor<16x8xf32, #b>
    // expected-error @below {{with fma needs a in shared memory}}
    %0 = "tile.mma"(%a, %b) {instruction = "fma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf32, #a>, tensor<16x8xf32, #b>) -> tensor<16x8xf32, #c>
    %1 = "tile.wait"(%0) : (tensor<16x8xf32, #c>) -> tensor<16x8xf32, #c>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#group = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64: 256, 512>>
#replicated = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64: 0, 0>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<64x16xf16, #group>
    %b = arith.constant dense<0.0> : tensor<16x16xf16, #replicated>
    // expected-error @below {{with wgmma needs b in shared memory}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x16xf16, #group>, tensor<16x16xf16, #replicated>) -> tensor<64x16xf32, #group>
    %1 = "tile.wait"(%0) : (tensor<64x16xf32, #group>) -> tensor<64x16xf32, #group>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#group = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64: 256, 512>>
#unswizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64, 128>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<64x16xf16, #group>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16, #unswizzled>>
    // expected-error @below {{needs b swizzled as wgmma reads it}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x16xf16, #group>, !tile.shared<tensor<16x16xf16, #unswizzled>>) -> tensor<64x16xf32, #group>
    %1 = "tile.wait"(%0) : (tensor<64x16xf32, #group>) -> tensor<64x16xf32, #group>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#group = #tile.registers<array<i64: 1, 8, 128>, array<i64: 2, 4, 16, 32, 64>, array<i64: 256, 512>>
#unswizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64, 128>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %a = arith.constant dense<0.0> : tensor<64x16xf16, #group>
    %b = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16, #unswizzled>>
    scf.for %i = %n to %n step %n : i32 {
      // expected-error @below {{with wgmma needs a in shared memory}}
      %0 = "tile.mma"(%a, %b) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
        : (tensor<64x16xf16, #group>, !tile.shared<tensor<16x16xf16, #unswizzled>>) -> tensor<64x16xf32, #group>
      %1 = "tile.wait"(%0) : (tensor<64x16xf32, #group>) -> tensor<64x16xf32, #group>
    }
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{is never waited for}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    "tile.fence"() : () -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16>>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    // expected-error @below {{has an operand overwritten before its wait}}
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<16x16xf16>>, tensor<16x8xf16>) -> tensor<16x8xf32>
    %t = arith.constant dense<0.0> : tensor<16x16xf16>
    "tile.store"(%t, %a) : (tensor<16x16xf16>, !tile.shared<tensor<16x16xf16>>) -> ()
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32>
    // expected-error @below {{needs the result of a 'tile.mma'}}
    %0 = "tile.wait"(%t) : (tensor<16x8xf32>) -> tensor<16x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<16x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x8xf16>
    %0 = "tile.mma"(%a, %b) {instruction = "m16n8k16", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<16x16xf16>, tensor<16x8xf16>) -> tensor<16x8xf32>
    // expected-error @below {{must keep the type, found tensor<16x8xf16>}}
    %1 = "tile.wait"(%0) : (tensor<16x8xf32>) -> tensor<16x8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %a = arith.constant dense<0.0> : tensor<64x16xf16>
    %b = arith.constant dense<0.0> : tensor<16x64xf16>
    // expected-error @below {{needs warps that each multiply their own registers, to keep to blocks}}
    %0 = "tile.mma"(%a, %b) {instruction = "wgmma", block_diagonal = "result", operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x16xf16>, tensor<16x64xf16>) -> tensor<64x16xf32>
    %1 = "tile.wait"(%0) : (tensor<64x16xf32>) -> tensor<64x16xf32>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
