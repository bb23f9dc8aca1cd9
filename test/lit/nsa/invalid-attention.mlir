// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @block_size(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 0, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @slots(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{slots must be 1 or more, found 0}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 4, slots = 0, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @window(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{window must be 0 or more, found -1}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 4, slots = 3, window = -1, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @ungated_window(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{'g_swa': found None, expected a gate for the window of 4 keys}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 4, slots = 3, window = 4, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @no_blocks(%q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{needs 'g_cmp' to choose blocks, or 'block_indices'}}
  %0:2 = "nsa.attention"(%q, %k, %v)
      {block_size = 4, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @short_lists(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>, %block_indices: tensor<1x8x2x2xi64>) {
  // expected-error @+1 {{slots must not exceed the list length 2 of 'block_indices', found 3}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %block_indices)
      {block_size = 4, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>, tensor<1x8x2x2xi64>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @counts_per_head(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>, %block_counts: tensor<1x8x4xi32>) {
  // expected-error @+1 {{'block_counts' must have key head count 2 like 'k', found 4}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %block_counts)
      {block_size = 4, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 1, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>, tensor<1x8x4xi32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @output(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{result 'output' must be tensor<1x8x4x16xf16>}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 4, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x2x16xf16>, tensor<1x8x2x3xi32>)
  return
}

// -----

func.func @indices(
    %q: tensor<1x8x4x16xf16>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>,
    %g_cmp: tensor<1x8x4xf32>) {
  // expected-error @+1 {{result 'indices' must be tensor<1x8x2x3xi32>}}
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp)
      {block_size = 4, slots = 3, window = 0, scale = 0.25 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x4x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>, tensor<1x8x4xf32>)
      -> (tensor<1x8x4x16xf16>, tensor<1x8x2x3xi64>)
  return
}
