// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @rank(%q: tensor<1x8x4x16xf16>, %k: tensor<8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'k' must be a tensor of shape [batch, key length, key head count, key width]}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @not_a_tensor(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: memref<1x8x2x16xf16>) {
  // expected-error @+1 {{'v' must be a tensor of shape}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, memref<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @element_type(%q: tensor<1x8x4x16xf64>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'q' must hold f16 or bf16 or f32, found f64}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf64>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @mixed_element_types(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xbf16>) {
  // expected-error @+1 {{'v' must hold f16 like 'q', found bf16}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xbf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @dynamic_heads(%q: tensor<1x8x?x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'q' must have a static query head count}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x?x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @no_width(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x0xf16>) {
  // expected-error @+1 {{'v' must have value width 1 or more, found 0}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x0xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @batches_differ(%q: tensor<1x8x4x16xf16>, %k: tensor<2x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'k' must have batch 1 like 'q', found 2}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<2x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @widths_differ(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'k' must have key width 16 like 'q', found 32}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x32xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @lengths_differ(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x9x2x16xf16>) {
  // expected-error @+1 {{'v' must have key length 8 like 'k', found 9}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x9x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @gate_shape(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %gate: tensor<1x8x2xf32>) {
  // expected-error @+1 {{'gate' must have query head count 4 like 'q', found 2}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %gate)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @addend_type(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %addend: tensor<1x8x4x16xf32>) {
  // expected-error @+1 {{'addend' must hold f16 like 'q', found f32}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %addend)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4x16xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @group_size(%q: tensor<1x8x3x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'q': found 3 heads, expected a multiple of the 2 heads of k}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x3x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @more_queries_than_keys(%q: tensor<1x9x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{'q': found query length 9, expected at most the key length 8}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x9x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @scale(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{scale must be finite, found inf}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 4, scale = 0x7FF0000000000000 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @one_boundary_list(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %cu_seqlens_q: tensor<3xi32>) {
  // expected-error @+1 {{needs both 'cu_seqlens_q' and 'cu_seqlens_k', or neither}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %cu_seqlens_q)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @boundary_type(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %cu_seqlens_q: tensor<3xi16>, %cu_seqlens_k: tensor<3xi32>) {
  // expected-error @+1 {{'cu_seqlens_q' must hold i32 or i64, found i16}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %cu_seqlens_q, %cu_seqlens_k)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<3xi16>, tensor<3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @boundary_counts_differ(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %cu_seqlens_q: tensor<3xi32>, %cu_seqlens_k: tensor<4xi32>) {
  // expected-error @+1 {{'cu_seqlens_k' must have boundary count 3 like 'cu_seqlens_q', found 4}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %cu_seqlens_q, %cu_seqlens_k)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<3xi32>, tensor<4xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @packed_batch(
    %q: tensor<?x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %cu_seqlens_q: tensor<3xi32>, %cu_seqlens_k: tensor<3xi32>) {
  // expected-error @+1 {{'q': found batch ?, expected 1, since cu_seqlens packs the sequences}}
  %0:3 = "nsa.window_attention"(%q, %k, %v, %cu_seqlens_q, %cu_seqlens_k)
      {window = 4, scale = 0.25 : f64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<?x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<3xi32>, tensor<3xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4x16xf16>)
  return
}
