// RUN: trilith-opt %s --tile-infer-layouts --split-input-file --verify-diagnostics --pretty | filecheck %s

// Each of 64 threads has two columns of all four rows, from the load on. So taking a row moves nothing.
// CHECK: #[[STRIPED:[a-z0-9]+]] = #tile.registers<array<i64: 1, 128, 256>, array<i64: 2, 4, 8, 16, 32>, array<i64: 64>>
// CHECK-LABEL: tile.kernel @striped
// CHECK: tile.load{{.*}}tensor<4x128xf16, #[[STRIPED]]>
// CHECK-NEXT: tile.slice
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x128xf16>, %n: i32):
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x128xf16>, i32, i32) -> !tile.box<tensor<4x128xf16>>
    %rows = "tile.load"(%box) : (!tile.box<tensor<4x128xf16>>) -> tensor<4x128xf16>
    %striped = "tile.stripe"(%rows) : (tensor<4x128xf16>) -> tensor<4x128xf16>
    %row = "tile.slice"(%striped) {offsets = array<i64: 3, 0>} : (tensor<4x128xf16>) -> tensor<1x128xf16>
  }) {sym_name = "striped", warps = 2, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
    // expected-error @below {{has no place once layouts are inferred}}
    %0 = "tile.stripe"(%t) : (tensor<16x8xf32, #rows>) -> tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
