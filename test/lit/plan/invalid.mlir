// RUN: trilith-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{'plan.multiprocessors' op the result must be of type index, found i32}}
%0 = "plan.multiprocessors"() : () -> i32

// -----

func.func @reshape_from_tensor(%x: tensor<8xf16>) {
  // expected-error @below {{reshapes memrefs only}}
  %0 = "plan.reshape"(%x) {operandSegmentSizes = array<i32: 1, 0>} : (tensor<8xf16>) -> memref<8xf16>
  return
}

// -----

func.func @reshape_to_tensor(%x: memref<8xf16>) {
  // expected-error @below {{reshapes memrefs only}}
  %0 = "plan.reshape"(%x) {operandSegmentSizes = array<i32: 1, 0>} : (memref<8xf16>) -> tensor<8xf16>
  return
}

// -----

func.func @reshape_element_type(%x: memref<8xf16>) {
  // expected-error @below {{cannot change the element type, found memref<4xf32>}}
  %0 = "plan.reshape"(%x) {operandSegmentSizes = array<i32: 1, 0>} : (memref<8xf16>) -> memref<4xf32>
  return
}

// -----

func.func @reshape_size_count(%x: memref<8xf16>, %n: index) {
  // expected-error @below {{needs 2 sizes for memref<?x?xf16>, found 1}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 1, 1>} : (memref<8xf16>, index) -> memref<?x?xf16>
  return
}

// -----

func.func @reshape_size_type(%x: memref<8xf16>, %n: i32) {
  // expected-error @below {{sizes must be of type index, found i32}}
  %0 = "plan.reshape"(%x, %n) {operandSegmentSizes = array<i32: 1, 1>} : (memref<8xf16>, i32) -> memref<?xf16>
  return
}

// -----

func.func @map_source(%x: tensor<?x64xf16>, %n: index) {
  // expected-error @below {{maps a memref, found tensor<?x64xf16>}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (tensor<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_result(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{gives a !plan.tensor_map, found index}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> index
  return
}

// -----

func.func @map_size_type(%x: memref<?x64xf16>, %n: i64) {
  // expected-error @below {{sizes and strides must be of type index, found i64}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, i64, i64, i64) -> !plan.tensor_map
  return
}

// -----

func.func @map_rank_zero(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{rank must be 1 to 5, found 0}}
  %0 = "plan.encode_tensor_map"(%x)
    {box = array<i64>, swizzle = 128, operandSegmentSizes = array<i32: 1, 0, 0>}
    : (memref<?x64xf16>) -> !plan.tensor_map
  return
}

// -----

func.func @map_rank_six(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{rank must be 1 to 5, found 6}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 1, 1, 1, 1, 1>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_size_count(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{needs 2 sizes and 1 strides}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 1, 1>}
    : (memref<?x64xf16>, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_stride_count(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{needs 2 sizes and 1 strides}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 2>}
    : (memref<?x64xf16>, index, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_large_box(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{box extents must be 1 to 256, found (64, 257)}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 257>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_empty_box(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{box extents must be 1 to 256, found (64, 0)}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 0>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_swizzle(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{swizzle must be 0, 32, 64 or 128, found 16}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 16, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_ragged_row(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{a box row must be a multiple of 16 bytes within the swizzle, found 24 bytes}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 12, 8>, swizzle = 128, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @map_wide_row(%x: memref<?x64xf16>, %n: index) {
  // expected-error @below {{a box row must be a multiple of 16 bytes within the swizzle, found 128 bytes}}
  %0 = "plan.encode_tensor_map"(%x, %n, %n, %n)
    {box = array<i64: 64, 8>, swizzle = 64, operandSegmentSizes = array<i32: 1, 2, 1>}
    : (memref<?x64xf16>, index, index, index) -> !plan.tensor_map
  return
}

// -----

func.func @launch_blocks(%n: i32, %x: index) {
  // expected-error @below {{the block count must be of type index, found i32}}
  "plan.launch"(%n, %x) {kernel = @k, threads = 128, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 1>}
    : (i32, index) -> ()
  return
}

// -----

func.func @launch_no_threads(%n: index, %x: index) {
  // expected-error @below {{threads must be 1 to 1024, found 0}}
  "plan.launch"(%n, %x) {kernel = @k, threads = 0, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 1>}
    : (index, index) -> ()
  return
}

// -----

func.func @launch_many_threads(%n: index, %x: index) {
  // expected-error @below {{threads must be 1 to 1024, found 1025}}
  "plan.launch"(%n, %x) {kernel = @k, threads = 1025, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 1>}
    : (index, index) -> ()
  return
}

// -----

func.func @launch_shared(%n: index, %x: index) {
  // expected-error @below {{shared_bytes must not be negative, found -1}}
  "plan.launch"(%n, %x) {kernel = @k, threads = 128, shared_bytes = -1, operandSegmentSizes = array<i32: 1, 1>}
    : (index, index) -> ()
  return
}

// -----

func.func @launch_argument(%n: index, %x: f32) {
  // expected-error @below {{passes memrefs, indices and tensor maps, found f32}}
  "plan.launch"(%n, %x) {kernel = @k, threads = 128, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 1>}
    : (index, f32) -> ()
  return
}
