// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{instruction must be one of m16n8k16, m16n8k8, mfma_16x16x32, mfma_32x32x16, m16n8k8_tf32, mfma_16x16x4, found 'm8n8k4'}}
    %0 = "simt.mma"(%v8xf16, %v4xf16, %v4xf32) {instruction = "m8n8k4"}
      : (vector<8xf16>, vector<4xf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf32 = arith.constant dense<0.0> : vector<8xf32>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{multiplies f16 or bf16, found f32}}
    %0 = "simt.mma"(%v8xf32, %v4xf32, %v4xf32) {instruction = "m16n8k16"}
      : (vector<8xf32>, vector<4xf32>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{a must be vector<8xf16>, found vector<4xf16>}}
    %0 = "simt.mma"(%v4xf16, %v4xf16, %v4xf32) {instruction = "m16n8k16"}
      : (vector<4xf16>, vector<4xf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %v4xbf16 = arith.constant dense<0.0> : vector<4xbf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{b must be vector<4xf16>, found vector<4xbf16>}}
    %0 = "simt.mma"(%v8xf16, %v4xbf16, %v4xf32) {instruction = "m16n8k16"}
      : (vector<8xf16>, vector<4xbf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    // expected-error @below {{c must be vector<4xf32>, found vector<4xf16>}}
    %0 = "simt.mma"(%v8xf16, %v4xf16, %v4xf16) {instruction = "m16n8k16"}
      : (vector<8xf16>, vector<4xf16>, vector<4xf16>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{result must be vector<4xf32>, found f32}}
    %0 = "simt.mma"(%v8xf16, %v4xf16, %v4xf32) {instruction = "m16n8k16"}
      : (vector<8xf16>, vector<4xf16>, vector<4xf32>) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{has no 'm16n8k16' on sm_75}}
    %0 = "simt.mma"(%v8xf16, %v4xf16, %v4xf32) {instruction = "m16n8k16"}
      : (vector<8xf16>, vector<4xf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %v2xf16 = arith.constant dense<0.0> : vector<2xf16>
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{has no 'm16n8k8' on gfx950}}
    %0 = "simt.mma"(%v4xf16, %v2xf16, %v4xf32) {instruction = "m16n8k8"}
      : (vector<4xf16>, vector<2xf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    // expected-error @below {{offset must be i32, found i64}}
    %0 = "simt.shared_address"(%i64) : (i64) -> i32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{result must be i32, found i64}}
    %0 = "simt.shared_address"(%i32) : (i32) -> i64
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{'simt.shared_address' op has no instruction on gfx950}}
    %0 = "simt.shared_address"(%i32) : (i32) -> i32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{multiplies f16 or bf16, found f32}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf32, %true) {element = f32, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xbf16 = arith.constant dense<0.0> : vector<8xbf16>
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{a must be i64 or vector<8xf16>, found vector<8xbf16>}}
    %0 = "simt.warpgroup_mma"(%v8xbf16, %i64, %v4xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (vector<8xbf16>, i64, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{cannot transpose an operand in registers}}
    %0 = "simt.warpgroup_mma"(%v8xf16, %i64, %v4xf32, %true) {element = f16, transpose_a = true, transpose_b = false}
      : (vector<8xf16>, i64, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v132xf32 = arith.constant dense<0.0> : vector<132xf32>
    %true = arith.constant true
    // expected-error @below {{c must be 4 to 128 f32 in steps of 4, found vector<132xf32>}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v132xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<132xf32>, i1) -> vector<132xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %true = arith.constant true
    // expected-error @below {{c must be 4 to 128 f32 in steps of 4, found vector<4xf16>}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf16, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf16>, i1) -> vector<4xf16>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %i32 = arith.constant 0 : i32
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{b must be i64, found i32}}
    %0 = "simt.warpgroup_mma"(%i64, %i32, %v4xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i32, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %i32 = arith.constant 0 : i32
    // expected-error @below {{accumulate must be i1, found i32}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf32, %i32) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf32>, i32) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{result must be vector<4xf32>, found vector<8xf32>}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf32>, i1) -> vector<8xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{needs a kernel of whole warpgroups, found 64 threads}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 64, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    %true = arith.constant true
    // expected-error @below {{'simt.warpgroup_mma' op has no instruction on sm_80}}
    %0 = "simt.warpgroup_mma"(%i64, %i64, %v4xf32, %true) {element = f16, transpose_a = false, transpose_b = false}
      : (i64, i64, vector<4xf32>, i1) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{needs one result for each operand, of the same type}}
    "simt.warpgroup_fence"(%v4xf32) {operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 0>}
      : (vector<4xf32>) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.warpgroup_fence' op has no instruction on sm_80}}
    "simt.warpgroup_fence"() {operandSegmentSizes = array<i32: 0>, resultSegmentSizes = array<i32: 0>} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.warpgroup_commit' op has no instruction on sm_80}}
    "simt.warpgroup_commit"() : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{pending must be 0 to 7, found 8}}
    "simt.warpgroup_wait"() {pending = 8, operandSegmentSizes = array<i32: 0>, resultSegmentSizes = array<i32: 0>}
      : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{needs one result for each operand, of the same type}}
    %0 = "simt.warpgroup_wait"(%v4xf32)
      {pending = 0, operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 1>}
      : (vector<4xf32>) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.warpgroup_wait' op has no instruction on sm_80}}
    "simt.warpgroup_wait"() {pending = 0, operandSegmentSizes = array<i32: 0>, resultSegmentSizes = array<i32: 0>}
      : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}
