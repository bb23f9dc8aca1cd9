// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%list: memref<?xi32>):
    // expected-error @below {{must have at most 262144 elements}}
    %t = "tile.iota"() {axis = 0} : () -> tensor<1048576x1048576xi32>
    "tile.scatter"(%list, %t, %t) : (memref<?xi32>, tensor<1048576x1048576xi32>, tensor<1048576x1048576xi32>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{cannot carry a buffer}}
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %0 = scf.for %i = %n to %n step %n iter_args(%c = %x) -> (memref<?x64xf16>) : i32 {
      %s = "tile.size"(%c) {axis = 0} : (memref<?x64xf16>) -> i32
      scf.yield %c : memref<?x64xf16>
    }
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{the same value in every element}}
  "tile.kernel"() ({
    %v = arith.constant dense<[[1, 2]]> : tensor<1x2xi32, #tile.registers<array<i64: 1>, array<i64: 0, 0, 0, 0, 0>, array<i64>>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{the same value in every element}}
  "tile.kernel"() ({
  ^bb0(%list: memref<?xi32>):
    %v = arith.constant dense_resource<blob> : tensor<1x2xi32>
    "tile.scatter"(%list, %v, %v) : (memref<?xi32>, tensor<1x2xi32>, tensor<1x2xi32>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<16x64xf16>>
    "tile.role"() ({
      %b = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
      // expected-error @below {{cannot stand in a role}}
      "tile.produce"(%ring) ({
      ^bb0(%slot: !tile.shared<tensor<16x64xf16>>):
        "tile.copy"(%b, %slot) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16>>) -> ()
      }) : (!tile.queue<tensor<16x64xf16>>) -> ()
      %0 = "tile.consume"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> !tile.shared<tensor<16x64xf16>>
      "tile.release"(%ring) : (!tile.queue<tensor<16x64xf16>>) -> ()
    }) {first_warp = 0, warps = 4, registers = 0} : () -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{does not give one scalar}}
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    %t = "tile.load"(%box) : (!tile.box<tensor<16x64xf16>>) -> tensor<16x64xf16>
    %c = arith.constant 0 : i1
    %e = arith.select %c, %box, %box : !tile.box<tensor<16x64xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{does not give one scalar}}
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %y: memref<?x64xf16>):
    %c = arith.constant 0 : i1
    %e = arith.select %c, %x, %y : memref<?x64xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{does not give one scalar}}
  "tile.kernel"() ({
  ^bb0(%list: memref<?xi32>):
    %t = arith.constant dense<0> : tensor<16x8xi32>
    %a, %b = arith.mulsi_extended %t, %t : tensor<16x8xi32>
    %c = arith.addi %b, %b : tensor<16x8xi32>
    "tile.scatter"(%list, %c, %c) : (memref<?xi32>, tensor<16x8xi32>, tensor<16x8xi32>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{takes a depth of at most 1024}}
    %m = "tile.mbarriers"() {depth = 1099511627776, arrivals = 1, offset = 0} : () -> !tile.signals
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
