// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{needs a power of two of warps and at most 1024 threads, found 3 warps}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 3, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  // expected-error @below {{at most 1024 threads, found 32 warps}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 32, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_70"} {
  // expected-error @below {{needs a module whose 'trilith.target' is one of}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{resident must be at least 1, found 0}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 0, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{cannot have a producer role on sm_80}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{with a producer needs whole warpgroups}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 2, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{24 to 256 producer registers in steps of 8}}
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 4, producer_registers = 41, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{takes contiguous or strided memrefs and i32s, found f32}}
  "tile.kernel"() ({
  ^bb0(%x: f32):
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{takes contiguous or strided memrefs and i32s, found memref<8xf16, strided}}
  "tile.kernel"() ({
  ^bb0(%x: memref<8xf16, strided<[2], offset: 3>>):
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{cannot hold 'memref.alloc'}}
  "tile.kernel"() ({
    %0 = memref.alloc() : memref<8xf16>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{has a 'arith.constant' whose result must have extents that are powers of two}}
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<3x8xf32>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#rows = #tile.registers<array<i64: 1, 2>, array<i64: 4, 8, 16, 32, 64>, array<i64>>
module attributes {trilith.target = "sm_90a"} {
  // expected-error @below {{whose layout is not for 4 warps of 32 lanes}}
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<16x8xf32, #rows>
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

func.func @outside() {
  // expected-error @below {{belongs inside a 'tile.kernel'}}
  %0 = "tile.program_id"() : () -> i32
  return
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
  func.func @main(%n: index, %i: i32) {
    // expected-error @below {{names no kernel of this module: @absent}}
    "tile.launch"(%n) {kernel = @absent, operandSegmentSizes = array<i32: 1, 0>} : (index) -> ()
    return
  }
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
  func.func @main(%n: index, %i: i32) {
    // expected-error @below {{needs an index of blocks, found i32}}
    "tile.launch"(%i) {kernel = @k, operandSegmentSizes = array<i32: 1, 0>} : (i32) -> ()
    return
  }
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
  func.func @main(%n: index, %i: i32) {
    // expected-error @below {{passes (i32) to a kernel that takes ()}}
    "tile.launch"(%n, %n) {kernel = @k, operandSegmentSizes = array<i32: 1, 1>} : (index, index) -> ()
    return
  }
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    "tile.role"() ({
      // expected-error @below {{must stand directly in its kernel}}
      "tile.role"() ({
        "tile.fence"() : () -> ()
      }) {first_warp = 0, warps = 1, registers = 0} : () -> ()
    }) {first_warp = 0, warps = 1, registers = 0} : () -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs an aligned power of two of the kernel's 8 warps}}
    "tile.role"() ({
      "tile.fence"() : () -> ()
    }) {first_warp = 2, warps = 2, registers = 0} : () -> ()
  }) {sym_name = "k", warps = 8, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs an aligned power of two of the kernel's 4 warps}}
    "tile.role"() ({
      "tile.fence"() : () -> ()
    }) {first_warp = 4, warps = 4, registers = 0} : () -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{may be followed by other roles only}}
    "tile.role"() ({
      "tile.fence"() : () -> ()
    }) {first_warp = 0, warps = 1, registers = 0} : () -> ()
    "tile.fence"() : () -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{the result must be an i32, found index}}
    %0 = "tile.program_id"() : () -> index
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{the result must be an i32, found i64}}
    %0 = "tile.program_count"() : () -> i64
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
