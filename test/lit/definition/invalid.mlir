// RUN: trilith-opt %s --split-input-file --verify-diagnostics

// The checks that every op gets from its declaration.

// -----

func.func @operand_count(%n: index) {
  // expected-error @below {{'plan.multiprocessors' op needs 0 operands, found 1}}
  %0 = "plan.multiprocessors"(%n) : (index) -> index
  return
}

// -----

func.func @result_count() {
  // expected-error @below {{'plan.multiprocessors' op needs 1 results, found 0}}
  "plan.multiprocessors"() : () -> ()
  return
}

// -----

func.func @region_count() {
  // expected-error @below {{'plan.multiprocessors' op needs 0 regions, found 1}}
  %0 = "plan.multiprocessors"() ({}) : () -> index
  return
}

// -----

func.func @segments_missing(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found None}}
  %0 = "plan.reshape"(%x, %n) : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_type(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i64: 1, 1>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i64: 1, 1>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_length(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i32: 1, 1, 0>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 1, 1, 0>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_sum(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i32: 1, 2>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 1, 2>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_absent_operand(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i32: 0, 2>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 0, 2>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_repeated_operand(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i32: 2, 0>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 2, 0>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @segments_negative(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{'operandSegmentSizes' must share 2 operands among its 2 fields, found array<i32: 3, -1>}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 3, -1>} : (memref<8xf16>, index) -> memref<?xf16>
  return
}

// -----

func.func @attribute_missing(%n: index) {
  // expected-error @below {{needs the attribute 'threads'}}
  "plan.launch"(%n) {kernel = @k, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 0>} : (index) -> ()
  return
}

// -----

func.func @attribute_kind(%n: index) {
  // expected-error @below {{attribute 'kernel' must be FlatSymbolRefAttr, found "k"}}
  "plan.launch"(%n) {kernel = "k", threads = 32, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 0>}
    : (index) -> ()
  return
}

// -----

func.func @verifier_raises(%x: memref<8xindex>, %n: index) {
  // expected-error @below {{'plan.encode_tensor_map' op is malformed}}
  %0 = "plan.encode_tensor_map"(%x, %n) {box = array<i64: 8>, swizzle = 0, operandSegmentSizes = array<i32: 1, 1, 0>}
    : (memref<8xindex>, index) -> !plan.tensor_map
  return
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{needs one block in its region, found 0}}
  "simt.kernel"() ({}) {sym_name = "k", threads = 32, shared_bytes = 0, resident = 1} : () -> ()
}
