// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{address must be i32, found i64}}
    "simt.async_copy"(%i64, %buffer, %i64, %true) : (i64, !llvm.ptr<1>, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{buffer must be !llvm.ptr<1>, found !llvm.ptr}}
    "simt.async_copy"(%i32, %map, %i64, %true) : (i32, !llvm.ptr, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %true = arith.constant true
    // expected-error @below {{offset must be i64, found i32}}
    "simt.async_copy"(%i32, %buffer, %i32, %true) : (i32, !llvm.ptr<1>, i32, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{mask must be i1, found i32}}
    "simt.async_copy"(%i32, %buffer, %i64, %i32) : (i32, !llvm.ptr<1>, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{'simt.async_copy' op has no instruction on sm_75}}
    "simt.async_copy"(%i32, %buffer, %i64, %true) : (i32, !llvm.ptr<1>, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.async_commit' op has no instruction on gfx950}}
    "simt.async_commit"() : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{pending must be 0 to 63, found -1}}
    "simt.async_wait"() {pending = -1} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.async_wait' op has no instruction on sm_75}}
    "simt.async_wait"() {pending = 0} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i64 = arith.constant 0 : i64
    %i32 = arith.constant 0 : i32
    // expected-error @below {{address must be i32, found i64}}
    "simt.load_to_shared"(%i64, %buffer, %i64, %i32) : (i64, !llvm.ptr<1>, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{buffer must be !llvm.ptr<1>, found i32}}
    "simt.load_to_shared"(%i32, %i32, %i64, %i32) : (i32, i32, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    // expected-error @below {{base must be i64, found i32}}
    "simt.load_to_shared"(%i32, %buffer, %i32, %i32) : (i32, !llvm.ptr<1>, i32, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{offset must be i32, found i64}}
    "simt.load_to_shared"(%i32, %buffer, %i64, %i64) : (i32, !llvm.ptr<1>, i64, i64) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{'simt.load_to_shared' op has no instruction on sm_80}}
    "simt.load_to_shared"(%i32, %buffer, %i64, %i32) : (i32, !llvm.ptr<1>, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{pending must be 0 to 63, found 64}}
    "simt.load_wait"() {pending = 64} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.load_wait' op has no instruction on sm_90a}}
    "simt.load_wait"() {pending = 0} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i64 = arith.constant 0 : i64
    %i32 = arith.constant 0 : i32
    // expected-error @below {{address must be i32, found i64}}
    "simt.tensor_copy"(%i64, %map, %i32, %i32) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
      : (i64, !llvm.ptr, i32, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    // expected-error @below {{tensor_map must be !llvm.ptr, found !llvm.ptr<1>}}
    "simt.tensor_copy"(%i32, %buffer, %i32, %i32) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
      : (i32, !llvm.ptr<1>, i32, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{barrier must be i32, found i64}}
    "simt.tensor_copy"(%i32, %map, %i64, %i32) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
      : (i32, !llvm.ptr, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i32 = arith.constant 0 : i32
    // expected-error @below {{needs 1 to 5 coordinates, found 0}}
    "simt.tensor_copy"(%i32, %map, %i32) {operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (i32, !llvm.ptr, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i32 = arith.constant 0 : i32
    // expected-error @below {{needs 1 to 5 coordinates, found 6}}
    "simt.tensor_copy"(%i32, %map, %i32, %i32, %i32, %i32, %i32, %i32, %i32)
      {operandSegmentSizes = array<i32: 1, 1, 1, 6>}
      : (i32, !llvm.ptr, i32, i32, i32, i32, i32, i32, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i32 = arith.constant 0 : i32
    %i64 = arith.constant 0 : i64
    // expected-error @below {{coordinates must be i32, found i32, i64}}
    "simt.tensor_copy"(%i32, %map, %i32, %i32, %i64) {operandSegmentSizes = array<i32: 1, 1, 1, 2>}
      : (i32, !llvm.ptr, i32, i32, i64) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}
