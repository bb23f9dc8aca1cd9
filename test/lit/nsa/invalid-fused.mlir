// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @branch_attention(%q: !q, %k: !k, %v: !k) {
  // expected-error @+1 {{result 'attention' must be tensor<1x?x8x32xf16>}}
  %0:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !k)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @ranked_key_length(%q: !q, %kc: !k, %vc: !k, %length: i32) {
  // expected-error @+1 {{'key_length' must be of type index, found i32}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, i32) -> (!q, !row, !q, !lists)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @ranked_block_size(%q: !q, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length)
      {block_size = 0, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q, !lists)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!bounds = tensor<?xi32>

func.func @ranked_entry_starts_of_a_batch(%q: !q, %kc: !k, %vc: !k, %length: index, %entries: !bounds) {
  // expected-error @+1 {{'cu_seqlens_q': found None, expected the tokens' boundaries beside cu_entries}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length, %entries)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 1>}
      : (!q, !k, !k, index, !bounds) -> (!q, !row, !q, !lists)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @ranked_dynamic_slots(%q: !q, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{must have rank 4 and a static slot count of 1 or more}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q, tensor<1x?x2x?xi32>)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @ranked_lists(%q: !q, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{must be tensor<1x?x2x4xi32>}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q, tensor<1x?x8x4xi32>)
  return
}

// -----

!k = tensor<1x?x2x32xf16>
!lists = tensor<1x?x2x4xi32>

func.func @ranked_group_size(%q: tensor<1x?x6x32xf16>, %kc: !k, %vc: !k, %length: index) {
  // expected-error @+1 {{takes group sizes (1, 2, 4, 8, 16), found 3}}
  %0:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x?x6x32xf16>, !k, !k, index) -> (tensor<1x?x6x32xf16>, tensor<1x?x6xf32>, tensor<1x?x6x32xf16>, !lists)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @local_block_size(%q: !q, %k: !k, %v: !k) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:5 = "nsa.local_attention"(%q, %k, %v)
      {window = 32, block_size = 0, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q, !q, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @local_short_window(%q: !q, %k: !k, %v: !k) {
  // expected-error @+1 {{window must be 32 or more, found 31}}
  %0:5 = "nsa.local_attention"(%q, %k, %v)
      {window = 31, block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q, !q, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @local_forced(%q: !q, %k: !k, %v: !k) {
  // expected-error @+1 {{result 'forced' must be tensor<1x?x8x32xf16>}}
  %0:5 = "nsa.local_attention"(%q, %k, %v)
      {window = 32, block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @local_forced_lse(%q: !q, %k: !k, %v: !k) {
  // expected-error @+1 {{result 'forced_lse' must be tensor<1x?x8xf32>}}
  %0:5 = "nsa.local_attention"(%q, %k, %v)
      {window = 32, block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q, !q, tensor<1x?x8xf16>)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @forced_without_lse(%q: !q, %k: !k, %v: !k, %lists: !lists, %forced: !q) {
  // expected-error @+1 {{needs both 'forced' and 'forced_lse', or neither}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !q) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @forced_element(%q: !q, %k: !k, %v: !k, %lists: !lists, %forced: tensor<1x?x8x32xf32>, %forced_lse: !row) {
  // expected-error @+1 {{'forced' must hold f16 like 'q', found f32}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced, %forced_lse)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, tensor<1x?x8x32xf32>, !row) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @forced_lse_element(%q: !q, %k: !k, %v: !k, %lists: !lists, %forced: !q, %forced_lse: tensor<1x?x8xf16>) {
  // expected-error @+1 {{'forced_lse' must hold f32, found f16}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced, %forced_lse)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !q, tensor<1x?x8xf16>) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!counts = tensor<1x?x2xi32>

func.func @forced_with_counts(
    %q: !q, %k: !k, %v: !k, %lists: !lists, %counts: !counts, %forced: !q, %forced_lse: !row) {
  // expected-error @+1 {{with 'forced' needs whole lists of 3 slots or more}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %counts, %forced, %forced_lse)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !counts, !q, !row) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @forced_with_unread_slots(%q: !q, %k: !k, %v: !k, %lists: !lists, %forced: !q, %forced_lse: !row) {
  // expected-error @+1 {{with 'forced' needs whole lists of 3 slots or more}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced, %forced_lse)
      {block_size = 16, slots = 3, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !q, !row) -> (!q, !row, !q)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @forced_with_two_slots(%q: !q, %k: !k, %v: !k, %lists: tensor<1x?x2x2xi32>, %forced: !q, %forced_lse: !row) {
  // expected-error @+1 {{with 'forced' needs whole lists of 3 slots or more}}
  %0:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced, %forced_lse)
      {block_size = 16, slots = 2, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, tensor<1x?x2x2xi32>, !q, !row) -> (!q, !row, !q)
  return
}
