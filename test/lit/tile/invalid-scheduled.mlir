// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    // expected-error @below {{which does not fit tensor<8x8xf16>}}
    %0 = "tile.slot"(%ring, %n) : (!tile.queue<tensor<8x8xf16>>, i32) -> !tile.shared<tensor<16x8xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<8x8xf16>>
    %wide = arith.constant 0 : i64
    // expected-error @below {{the count must be an i32, found i64}}
    %0 = "tile.slot"(%ring, %wide) : (!tile.queue<tensor<8x8xf16>>, i64) -> !tile.shared<tensor<8x8xf16>>
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
    // expected-error @below {{is not available on sm_80}}
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{gives !tile.signals, found i32}}
    %0 = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> i32
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{needs a positive depth and number of arrivals}}
    %0 = "tile.mbarriers"() {depth = 2, arrivals = 0, offset = -1} : () -> !tile.signals
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    // expected-error @below {{needs the result of a 'tile.mbarriers', found i32}}
    "tile.arrive"(%n, %n) : (i32, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %wide = arith.constant 0 : i64
    // expected-error @below {{the count must be an i32, found i64}}
    "tile.await"(%full, %wide) {previous = false, leader = false} : (!tile.signals, i64) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32, %floats: memref<?xf32>):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x8xf32, #plain>>
    %box = "tile.view"(%floats, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 1, 0, 0>}
      : (memref<?xf32>, i32) -> !tile.box<tensor<128xf32>>
    // expected-error @below {{cannot use TMA: its buffer is a vector, or empty}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<128xf32>>, !tile.shared<tensor<16x8xf32, #plain>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %zero, %n) {limited = array<i64: 1>, operandSegmentSizes = array<i32: 1, 2, 1, 0>}
      : (memref<?x64xf16>, i32, i32, i32) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{cannot use TMA: only one axis may have a limit}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<32x32xf16>>
    // expected-error @below {{cannot use TMA: its rows are not the tile's rows}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<32x32xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32, %deep: memref<?x?x?x64xf16>):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%deep, %n, %n, %n, %zero, %n) {limited = array<i64: 0>, operandSegmentSizes = array<i32: 1, 4, 1, 0>}
      : (memref<?x?x?x64xf16>, i32, i32, i32, i32, i32) -> !tile.box<tensor<16x1x1x64xf16>>
    // expected-error @below {{cannot use TMA: a tensor map has at most 5 dimensions}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<16x1x1x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#plain = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<2x64xf16, #plain>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<2x64xf16>>
    // expected-error @below {{cannot use TMA: it has fewer than 8 rows}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<2x64xf16>>, !tile.shared<tensor<2x64xf16, #plain>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32, %list: memref<?xi32>):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<32x64xf16>>
    %box = "tile.view"(%x, %n, %zero, %list) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 1>}
      : (memref<?x64xf16>, i32, i32, memref<?xi32>) -> !tile.box<tensor<32x64xf16>>
    // expected-error @below {{cannot use TMA: it lists more than 16 rows}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<32x64xf16>>, !tile.shared<tensor<32x64xf16>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{cannot use TMA: its rows are not known to be 16-byte aligned}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#unswizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 64, 128>>
module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x16xf16, #unswizzled>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x16xf16>>
    // expected-error @below {{cannot use TMA: the tile is not swizzled as the hardware expects}}
    "tile.tensor_copy"(%box, %s, %full, %n)
      : (!tile.box<tensor<16x16xf16>>, !tile.shared<tensor<16x16xf16, #unswizzled>>, !tile.signals, i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_75"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{is not available on sm_75}}
    "tile.async_copy"(%box, %s) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32):
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{it has less than 16 bytes for each thread}}
    "tile.async_copy"(%box, %s) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>) -> ()
  }) {sym_name = "k", warps = 8, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%n: i32, %odd: memref<?x63xf16>):
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%odd, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x63xf16>, i32, i32) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{its rows are not known to be 16-byte aligned}}
    "tile.async_copy"(%box, %s) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

#swizzled = #tile.offsets<array<i64: 1, 2, 4, 8, 16, 32, 72, 144, 288, 512>>
module attributes {trilith.target = "gfx950"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32, %list: memref<?xi32>):
    %zero = arith.constant 0 : i32
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<16x64xf16, #swizzled>>
    %box = "tile.view"(%x, %n, %zero, %list) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 1>}
      : (memref<?x64xf16>, i32, i32, memref<?xi32>) -> !tile.box<tensor<16x64xf16>>
    // expected-error @below {{its rows may lie further apart than a direct-to-LDS load reaches}}
    "tile.async_copy"(%box, %s) : (!tile.box<tensor<16x64xf16>>, !tile.shared<tensor<16x64xf16, #swizzled>>) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
    // expected-error @below {{pending must not be negative, found -1}}
    "tile.copy_wait"() {pending = -1, operandSegmentSizes = array<i32: 0>} : () -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%n: i32):
    // expected-error @below {{a slot must be a shared tile, found i32}}
    "tile.copy_wait"(%n) {pending = 0, operandSegmentSizes = array<i32: 1>} : (i32) -> ()
  }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{is not available on gfx950}}
    "tile.empty_copy"() : () -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{cannot stand in a kernel with a producer}}
    "tile.admit_next"() : () -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0:
    // expected-error @below {{cannot share a kernel with 'tile.await_previous', since three launches could then overlap}}
    "tile.admit_next"() : () -> ()
    "tile.await_previous"() : () -> ()
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
