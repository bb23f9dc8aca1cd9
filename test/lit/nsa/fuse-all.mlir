// RUN: trilith-opt %s --nsa-fuse-gates --nsa-fuse-ranking --nsa-fuse-forced --pretty | filecheck %s

// Whatever the order of the primitives, they become the same three ops.

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

// CHECK-LABEL: func.func @window_first
// CHECK:      tensor.dim
// CHECK-NEXT: %output, %lse, %attention, %indices = nsa.ranked_attention
// CHECK-NEXT: %output_1, %lse_1, %attention_1, %forced, %forced_lse = nsa.local_attention q=%q, k=%k, v=%v, gate=%gate, addend=%output, window=32
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%indices, forced=%forced, forced_lse=%forced_lse, gate=%gate, addend=%output_1, block_size=16
// CHECK-NEXT: return %output_2 :
func.func @window_first(%q: !q, %k: !k, %v: !k, %kc: !k, %vc: !k, %gate: !row) -> !q {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%slc#0, %swa#0, %cmp#0, %gate, %gate, %gate) {operandSegmentSizes = array<i32: 3, 3>}
      : (!q, !q, !q, !row, !row, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @window_before_ranking
// CHECK:      tensor.dim
// CHECK-NEXT: %output, %lse, %attention, %indices = nsa.ranked_attention
// CHECK-NEXT: %output_1, %lse_1, %attention_1, %forced, %forced_lse = nsa.local_attention q=%q, k=%k, v=%v, gate=%gate, addend=%output, window=32
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%indices, forced=%forced, forced_lse=%forced_lse, gate=%gate, addend=%output_1, block_size=16
// CHECK-NEXT: return %output_2 :
func.func @window_before_ranking(%q: !q, %k: !k, %v: !k, %kc: !k, %vc: !k, %gate: !row) -> !q {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%swa#0, %cmp#0, %slc#0, %gate, %gate, %gate) {operandSegmentSizes = array<i32: 3, 3>}
      : (!q, !q, !q, !row, !row, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @window_last_and_branches_kept
// CHECK:      tensor.dim
// CHECK-NEXT: %output, %lse, %attention, %indices = nsa.ranked_attention
// CHECK-NEXT: %output_1, %lse_1, %attention_1, %forced, %forced_lse = nsa.local_attention q=%q, k=%k, v=%v, gate=%gate, addend=%output, window=32
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%indices, forced=%forced, forced_lse=%forced_lse, gate=%gate, addend=%output_1, block_size=16
// CHECK-NEXT: return %output_2, %attention, %attention_1, %attention_2, %indices :
func.func @window_last_and_branches_kept(
    %q: !q, %k: !k, %v: !k, %kc: !k, %vc: !k, %gate: !row) -> (!q, !q, !q, !q, !lists) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%cmp#0, %slc#0, %swa#0, %gate, %gate, %gate) {operandSegmentSizes = array<i32: 3, 3>}
      : (!q, !q, !q, !row, !row, !row) -> !q
  return %sum, %cmp#0, %swa#0, %slc#0, %lists : !q, !q, !q, !q, !lists
}
