// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @no_stride(%q: !q, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{stride must be 1 or more, found 0}}
  %0:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 0, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @gaps_between_entries(%q: !q, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{'stride': found 17, expected at most the entry length 16}}
  %0:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 17, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!bounds = tensor<?xi32>

func.func @entry_starts_of_a_batch(%q: !q, %kc: !k, %vc: !k, %length: index, %entries: !bounds) {
  // expected-error @+1 {{'cu_seqlens_q': found None, expected the tokens' boundaries beside cu_entries}}
  %0:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %entries)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 1>}
      : (!q, !k, !k, index, !bounds) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @entry_start_count(%q: !q, %kc: !k, %vc: !k, %length: index, %cu: tensor<3xi32>, %entries: tensor<2xi32>) {
  // expected-error @+1 {{'cu_entries' must have boundary count 3 like 'cu_seqlens_q', found 2}}
  %0:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %cu, %cu, %entries)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 1, 1>}
      : (!q, !k, !k, index, tensor<3xi32>, tensor<3xi32>, tensor<2xi32>) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @empty_entries(%q: !q, %kc: !k, %lse: !row, %length: index) {
  // expected-error @+1 {{entry_length must be 1 or more, found 0}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 0, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @select_stride(%q: !q, %kc: !k, %lse: !row, %length: index) {
  // expected-error @+1 {{'stride': found 16, expected at most the entry length 8}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 8, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!bounds = tensor<?xi32>

func.func @select_entry_starts_of_a_batch(%q: !q, %kc: !k, %lse: !row, %length: index, %entries: !bounds) {
  // expected-error @+1 {{'cu_seqlens_q': found None, expected the tokens' boundaries beside cu_entries}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length, %entries)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 1>}
      : (!q, !k, !row, index, !bounds) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @entries_longer_than_blocks(%q: !q, %kc: !k, %lse: !row, %length: index) {
  // expected-error @+1 {{'entry_length': found 32, expected at most block_size, which is 16}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 32, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @stride_does_not_divide_blocks(%q: !q, %kc: !k, %lse: !row, %length: index) {
  // expected-error @+1 {{'stride': found 3, expected a divisor of entry_length 6 and block_size 16}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 6, stride = 3, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @stride_does_not_divide_entries(%q: !q, %kc: !k, %lse: !row, %length: index) {
  // expected-error @+1 {{'stride': found 4, expected a divisor of entry_length 6 and block_size 16}}
  %0 = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 6, stride = 4, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return
}
