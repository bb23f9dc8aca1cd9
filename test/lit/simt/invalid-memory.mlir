// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{buffer must be !llvm.ptr<1>, found !llvm.ptr}}
    %0 = "simt.load"(%map, %i64, %true) : (!llvm.ptr, i64, i1) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %true = arith.constant true
    // expected-error @below {{offset must be i64, found i32}}
    %0 = "simt.load"(%buffer, %i32, %true) : (!llvm.ptr<1>, i32, i1) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i64 = arith.constant 0 : i64
    %i32 = arith.constant 0 : i32
    // expected-error @below {{mask must be i1, found i32}}
    %0 = "simt.load"(%buffer, %i64, %i32) : (!llvm.ptr<1>, i64, i32) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{moves 1, 2, 4, 8 or 16 bytes of whole-byte elements, found vector<8xf32>}}
    %0 = "simt.load"(%buffer, %i64, %true) : (!llvm.ptr<1>, i64, i1) -> vector<8xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
    %f32 = arith.constant 0.0 : f32
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{buffer must be !llvm.ptr<1>, found !llvm.ptr}}
    "simt.store"(%f32, %map, %i64, %true) : (f32, !llvm.ptr, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %f32 = arith.constant 0.0 : f32
    %i32 = arith.constant 0 : i32
    %true = arith.constant true
    // expected-error @below {{offset must be i64, found i32}}
    "simt.store"(%f32, %buffer, %i32, %true) : (f32, !llvm.ptr<1>, i32, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %f32 = arith.constant 0.0 : f32
    %i64 = arith.constant 0 : i64
    %i32 = arith.constant 0 : i32
    // expected-error @below {{mask must be i1, found i32}}
    "simt.store"(%f32, %buffer, %i64, %i32) : (f32, !llvm.ptr<1>, i64, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %v3xf16 = arith.constant dense<0.0> : vector<3xf16>
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{moves 1, 2, 4, 8 or 16 bytes of whole-byte elements, found vector<3xf16>}}
    "simt.store"(%v3xf16, %buffer, %i64, %true) : (vector<3xf16>, !llvm.ptr<1>, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    // expected-error @below {{address must be i32, found i64}}
    %0 = "simt.shared_load"(%i64) : (i64) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{moves 1, 2, 4, 8 or 16 bytes of whole-byte elements, found vector<8xi1>}}
    %0 = "simt.shared_load"(%i32) : (i32) -> vector<8xi1>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{address must be i32, found i64}}
    "simt.shared_store"(%f32, %i64, %true) : (f32, i64, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    %i32 = arith.constant 0 : i32
    // expected-error @below {{mask must be i1, found i32}}
    "simt.shared_store"(%f32, %i32, %i32) : (f32, i32, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %i32 = arith.constant 0 : i32
    %true = arith.constant true
    // expected-error @below {{moves 1, 2, 4, 8 or 16 bytes of whole-byte elements, found !llvm.ptr<1>}}
    "simt.shared_store"(%buffer, %i32, %true) : (!llvm.ptr<1>, i32, i1) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    // expected-error @below {{address must be i32, found i64}}
    %0 = "simt.matrix_load"(%i64) {instruction = "ldmatrix.x4"} : (i64) -> vector<8xf16>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{has no instruction 'ldmatrix.x4' on gfx950}}
    %0 = "simt.matrix_load"(%i32) {instruction = "ldmatrix.x4"} : (i32) -> vector<8xf16>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{moves 8 16-bit elements with ldmatrix.x4, found vector<4xf32>}}
    %0 = "simt.matrix_load"(%i32) {instruction = "ldmatrix.x4"} : (i32) -> vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{moves 4 16-bit elements with ds_read_b64_tr_b16, found vector<8xf16>}}
    %0 = "simt.matrix_load"(%i32) {instruction = "ds_read_b64_tr_b16"} : (i32) -> vector<8xf16>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %i64 = arith.constant 0 : i64
    // expected-error @below {{address must be i32, found i64}}
    "simt.matrix_store"(%v4xf16, %i64) {instruction = "stmatrix.x2"} : (vector<4xf16>, i64) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf16 = arith.constant dense<0.0> : vector<4xf16>
    %i32 = arith.constant 0 : i32
    // expected-error @below {{has no instruction 'stmatrix.x2' on sm_80}}
    "simt.matrix_store"(%v4xf16, %i32) {instruction = "stmatrix.x2"} : (vector<4xf16>, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v8xf16 = arith.constant dense<0.0> : vector<8xf16>
    %i32 = arith.constant 0 : i32
    // expected-error @below {{moves 4 16-bit elements with stmatrix.x2, found vector<8xf16>}}
    "simt.matrix_store"(%v8xf16, %i32) {instruction = "stmatrix.x2"} : (vector<8xf16>, i32) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %pair = arith.constant dense<0> : vector<2xi32>
    %i64 = arith.constant 0 : i64
    %true = arith.constant true
    // expected-error @below {{value must be vector<1xi32>, found vector<2xi32>}}
    %0 = "simt.atomic_add"(%pair, %buffer, %i64, %true) : (vector<2xi32>, !llvm.ptr<1>, i64, i1) -> vector<2xi32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}
