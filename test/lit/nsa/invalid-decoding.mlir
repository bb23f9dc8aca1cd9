// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @block_size(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @page_size(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{'pooled_keys': found 2 entries a page, expected 4, one for each block of 8 in a page of 32}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 8, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @value_pages(
    %new: !new, %keys: !pages, %values: tensor<?x16x2x16xf16>,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{'value_pages' must have page size 32 like 'key_pages', found 16}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, tensor<?x16x2x16xf16>, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, tensor<?x16x2x16xf16>, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @requests(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<3xi32>) {
  // expected-error @+1 {{'k': found batch 2, expected 3, one for each of lengths}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<3xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @packed_batch(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>, %bounds: tensor<3xi32>) {
  // expected-error @+1 {{'k': found batch 2, expected 1, since cu_seqlens packs the sequences}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths, %bounds)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>, tensor<3xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<1x5x2x16xf16>
func.func @packed_requests(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>, %bounds: tensor<2xi32>) {
  // expected-error @+1 {{'cu_seqlens': found 2 boundaries, expected 3 for the 2 requests of lengths}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths, %bounds)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @result(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{result 'new_pooled_values' must be tensor<?x2x2x16xf16>}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pages)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x3x16xf16>
!gate = tensor<2x1x3xf32>
func.func @heads(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{'q': found 3 heads, expected a multiple of the 2 heads of key_pages}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = 0, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @slots(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{slots must be 1 or more, found 0}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 0, window = 0, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @window(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{window must be 0 or more, found -1}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = -1, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @window_gate(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{'g_swa': found None, expected a gate for the window of 8 keys}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = 8, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @scale(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{scale must be finite}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = 0, scale = 0x7FF0000000000000 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @output(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{result 'output' must be tensor<2x1x4x16xf16>}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = 0, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!gate, tensor<2x1x2x4xi32>)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!q = tensor<2x1x4x16xf16>
!gate = tensor<2x1x4xf32>
func.func @indices(
    %q: !q, %pages: !pages, %pooled: !pooled, %table: tensor<?x?xi32>, %lengths: tensor<?xi32>, %gate: !gate) {
  // expected-error @+1 {{result 'indices' must be tensor<2x1x2x4xi32>}}
  %0:2 = "nsa.paged_attention"(%q, %pages, %pages, %pooled, %pooled, %table, %lengths, %gate)
      {block_size = 16, slots = 4, window = 0, scale = 0.5 : f64,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<?xi32>, !gate) -> (!q, tensor<2x1x2x5xi32>)
  return
}
