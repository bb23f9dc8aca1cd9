// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @compress_block_size(%x: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0 = "nsa.compress"(%x)
      {block_size = 0, operandSegmentSizes = array<i32: 1, 0>}
      : (tensor<1x8x2x16xf16>)
      -> tensor<1x2x2x16xf16>
  return
}

// -----

func.func @compress_packed_batch(%x: tensor<2x8x2x16xf16>, %cu_seqlens: tensor<3xi32>) {
  // expected-error @+1 {{'x': found batch 2, expected 1, since cu_seqlens packs the sequences}}
  %0 = "nsa.compress"(%x, %cu_seqlens)
      {block_size = 4, operandSegmentSizes = array<i32: 1, 1>}
      : (tensor<2x8x2x16xf16>, tensor<3xi32>)
      -> tensor<1x2x2x16xf16>
  return
}

// -----

func.func @compress_keeps_the_short_block(%x: tensor<1x9x2x16xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<1x3x2x16xf16>}}
  %0 = "nsa.compress"(%x)
      {block_size = 4, operandSegmentSizes = array<i32: 1, 0>}
      : (tensor<1x9x2x16xf16>)
      -> tensor<1x2x2x16xf16>
  return
}

// -----

func.func @compress_packed_bound(%x: tensor<1x8x2x16xf16>, %cu_seqlens: tensor<3xi32>) {
  // expected-error @+1 {{result 'result' must be tensor<1x4x2x16xf16>}}
  %0 = "nsa.compress"(%x, %cu_seqlens)
      {block_size = 4, operandSegmentSizes = array<i32: 1, 1>}
      : (tensor<1x8x2x16xf16>, tensor<3xi32>)
      -> tensor<1x2x2x16xf16>
  return
}

// -----

func.func @compressed_key_length(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %v: tensor<1x2x2x16xf16>,
    %key_length: i32) {
  // expected-error @+1 {{'key_length' must be of type index, found i32}}
  %0:3 = "nsa.compressed_attention"(%q, %k, %v, %key_length)
      {block_size = 4, stride = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x2x2x16xf16>, i32)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @compressed_block_size(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %v: tensor<1x2x2x16xf16>,
    %key_length: index) {
  // expected-error @+1 {{block_size must be 1 or more, found -4}}
  %0:3 = "nsa.compressed_attention"(%q, %k, %v, %key_length)
      {block_size = -4, stride = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x2x2x16xf16>, index)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @compressed_lengths_differ(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %key_length: index) {
  // expected-error @+1 {{'v' must have pooled length 2 like 'k', found 8}}
  %0:3 = "nsa.compressed_attention"(%q, %k, %v, %key_length)
      {block_size = 4, stride = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x2x16xf16>, index)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @select_key_length(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %lse: tensor<1x8x4xf32>,
    %key_length: i64) {
  // expected-error @+1 {{'key_length' must be of type index, found i64}}
  %0 = "nsa.select_blocks"(%q, %k, %lse, %key_length)
      {block_size = 4, entry_length = 4, stride = 4, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x4xf32>, i64)
      -> tensor<1x8x2x3xi32>
  return
}

// -----

func.func @select_block_size(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %lse: tensor<1x8x4xf32>,
    %key_length: index) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0 = "nsa.select_blocks"(%q, %k, %lse, %key_length)
      {block_size = 0, entry_length = 0, stride = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x4xf32>, index)
      -> tensor<1x8x2x3xi32>
  return
}

// -----

func.func @select_lse(%q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %lse: tensor<1x8x4xf16>, %key_length: index) {
  // expected-error @+1 {{'lse' must hold f32, found f16}}
  %0 = "nsa.select_blocks"(%q, %k, %lse, %key_length)
      {block_size = 4, entry_length = 4, stride = 4, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x4xf16>, index)
      -> tensor<1x8x2x3xi32>
  return
}

// -----

func.func @select_dynamic_slots(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %lse: tensor<1x8x4xf32>,
    %key_length: index) {
  // expected-error @+1 {{'result' must have rank 4 and a static slot count of 1 or more}}
  %0 = "nsa.select_blocks"(%q, %k, %lse, %key_length)
      {block_size = 4, entry_length = 4, stride = 4, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x4xf32>, index)
      -> tensor<1x8x2x?xi32>
  return
}

// -----

func.func @select_result(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x2x2x16xf16>, %lse: tensor<1x8x4xf32>,
    %key_length: index) {
  // expected-error @+1 {{result 'result' must be tensor<1x8x2x3xi32>}}
  %0 = "nsa.select_blocks"(%q, %k, %lse, %key_length)
      {block_size = 4, entry_length = 4, stride = 4, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x2x2x16xf16>, tensor<1x8x4xf32>, index)
      -> tensor<1x8x4x3xi32>
  return
}

// -----

func.func @selected_index_type(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %block_indices: tensor<1x8x2x3xf32>) {
  // expected-error @+1 {{'block_indices' must hold i32 or i64, found f32}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %block_indices)
      {block_size = 4, slots = 3, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x3xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @selected_block_size(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %block_indices: tensor<1x8x2x3xi32>) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %block_indices)
      {block_size = 0, slots = 3, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @selected_no_slots(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %block_indices: tensor<1x8x2x3xi32>) {
  // expected-error @+1 {{slots must be 1 or more, found 0}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %block_indices)
      {block_size = 4, slots = 0, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @selected_short_lists(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %block_indices: tensor<1x8x2x3xi32>) {
  // expected-error @+1 {{slots must not exceed the list length 3 of 'block_indices', found 4}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %block_indices)
      {block_size = 4, slots = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @window_off(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{window must be 1 or more, found 0}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 0, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @branch_output(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{result 'output' must be tensor<1x8x4x16xf16>}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf32>, tensor<1x8x4xf32>, tensor<1x8x4x16xf32>)
  return
}

// -----

func.func @branch_lse(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{result 'lse' must be tensor<1x8x4xf32>}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf16>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @combine_nothing() {
  // expected-error @+1 {{needs at least one branch}}
  %0 = "nsa.gated_combine"()
      {operandSegmentSizes = array<i32: 0, 0>}
      : ()
      -> tensor<1x8x4x16xf16>
  return
}

// -----

func.func @combine_gate_count(
    %branch0: tensor<1x8x4x16xf16>, %branch1: tensor<1x8x4x16xf16>, %gate0: tensor<1x8x4xf32>) {
  // expected-error @+1 {{'gates': found 1 tensors, expected 2, one for each of branches}}
  %0 = "nsa.gated_combine"(%branch0, %branch1, %gate0)
      {operandSegmentSizes = array<i32: 2, 1>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4xf32>)
      -> tensor<1x8x4x16xf16>
  return
}

// -----

func.func @combine_gate_shape(%branch0: tensor<1x8x4x16xf16>, %gate0: tensor<1x7x4xf32>) {
  // expected-error @+1 {{'gates[0]' must have query length 8 like 'branches[0]', found 7}}
  %0 = "nsa.gated_combine"(%branch0, %gate0)
      {operandSegmentSizes = array<i32: 1, 1>}
      : (tensor<1x8x4x16xf16>, tensor<1x7x4xf32>)
      -> tensor<1x8x4x16xf16>
  return
}

// -----

func.func @combine_branch_type(
    %branch0: tensor<1x8x4x16xf16>, %branch1: tensor<1x8x4x16xf32>, %gate0: tensor<1x8x4xf32>,
    %gate1: tensor<1x8x4xf32>) {
  // expected-error @+1 {{'branches[1]' must hold f16 like 'branches', found f32}}
  %0 = "nsa.gated_combine"(%branch0, %branch1, %gate0, %gate1)
      {operandSegmentSizes = array<i32: 2, 2>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x4x16xf32>, tensor<1x8x4xf32>, tensor<1x8x4xf32>)
      -> tensor<1x8x4x16xf16>
  return
}
