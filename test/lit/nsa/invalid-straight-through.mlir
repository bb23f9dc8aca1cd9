// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @block_size(%q: !q, %k: !k, %lse: !row, %lists: !lists) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0 = "nsa.block_weights_backward"(%q, %k, %k, %q, %lse, %q, %lists)
      {block_size = 0, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> !weights
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @d_weights(%q: !q, %k: !k, %lse: !row, %lists: !lists) {
  // expected-error @+1 {{result 'd_weights' must be tensor<1x?x2x4xf32>}}
  %0 = "nsa.block_weights_backward"(%q, %k, %k, %q, %lse, %q, %lists)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @slots(%q: !q, %k: !k, %lse: !row, %lists: !lists, %d: tensor<1x?x2x5xf32>, %length: index) {
  // expected-error @+1 {{'d_weights' must have list length 4 like 'block_indices', found 5}}
  %0:3 = "nsa.importance_backward"(%q, %k, %lse, %lists, %d, %length)
      {block_size = 16, entry_length = 8, stride = 4, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, !lists, tensor<1x?x2x5xf32>, index) -> (!q, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @stride(%q: !q, %k: !k, %lse: !row, %lists: !lists, %d: !weights, %length: index) {
  // expected-error @+1 {{stride must be 1 or more, found 0}}
  %0:3 = "nsa.importance_backward"(%q, %k, %lse, %lists, %d, %length)
      {block_size = 16, entry_length = 8, stride = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, !lists, !weights, index) -> (!q, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @nesting(%q: !q, %k: !k, %lse: !row, %lists: !lists, %d: !weights, %length: index) {
  // expected-error @+1 {{'stride': found 3, expected a divisor of entry_length 6 and block_size 16}}
  %0:3 = "nsa.importance_backward"(%q, %k, %lse, %lists, %d, %length)
      {block_size = 16, entry_length = 6, stride = 3, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, !lists, !weights, index) -> (!q, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

func.func @d_lse(%q: !q, %k: !k, %lse: !row, %lists: !lists, %d: !weights, %length: index) {
  // expected-error @+1 {{result 'd_lse' must be tensor<1x?x8xf32>}}
  %0:3 = "nsa.importance_backward"(%q, %k, %lse, %lists, %d, %length)
      {block_size = 16, entry_length = 8, stride = 4, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, !lists, !weights, index) -> (!q, !k, !q)
  return
}
