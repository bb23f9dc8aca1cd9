// RUN: trilith-opt %s --nsa-fuse-forced --pretty | filecheck %s

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!counts = tensor<1x?x2xi32>
!bounds = tensor<?xi32>

// CHECK-LABEL: func.func @gated_chain
// CHECK:      %output, %lse_1, %attention, %indices = nsa.ranked_attention
// CHECK-NEXT: %output_1, %lse_2, %attention_1, %forced_1, %forced_lse_1 = nsa.local_attention q=%q, k=%k, v=%v, gate=%gate, addend=%output, cu_seqlens_q=%cu, cu_seqlens_k=%cu, window=32, block_size=16
// CHECK-NEXT: %output_2, %lse_3, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%indices, forced=%forced_1, forced_lse=%forced_lse_1, gate=%gate, addend=%output_1, cu_seqlens_q=%cu, cu_seqlens_k=%cu, block_size=16
// CHECK-NEXT: return %output_2, %lse_3, %attention_2, %lse_2, %attention_1 :
func.func @gated_chain(
    %q: !q, %k: !k, %v: !k, %kc: !k, %vc: !k, %gate: !row, %cu: !bounds) -> (!q, !row, !q, !row, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %cmp:4 = "nsa.ranked_attention"(%q, %kc, %vc, %length, %gate, %cu, %cu)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0, 1, 1, 0>}
      : (!q, !k, !k, index, !row, !bounds, !bounds) -> (!q, !row, !q, !lists)
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %gate, %cmp#0, %cu, %cu)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1>}
      : (!q, !k, !k, !row, !q, !bounds, !bounds) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %cmp#3, %gate, %swa#0, %cu, %cu)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1>}
      : (!q, !k, !k, !lists, !row, !q, !bounds, !bounds) -> (!q, !row, !q)
  return %slc#0, %slc#1, %slc#2, %swa#1, %swa#2 : !q, !row, !q, !row, !q
}

// CHECK-LABEL: func.func @window_written_last
// CHECK:      %select_blocks = nsa.select_blocks
// CHECK-NEXT: %late = arith.mulf %root, %root :
// CHECK-NEXT: %output_1, %lse_2, %attention_1, %forced_1, %forced_lse_1 = nsa.local_attention q=%q, k=%k, v=%v, gate=%late, window=32
// CHECK-NEXT: %output_2, %lse_3, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%select_blocks, forced=%forced_1, forced_lse=%forced_lse_1, block_size=16
// CHECK-NEXT: %twice = arith.addf %output_2, %output_2 :
// CHECK-NEXT: return %twice, %output_1 :
func.func @window_written_last(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %root: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  %twice = arith.addf %slc#0, %slc#0 : !q
  %late = arith.mulf %root, %root : !row
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %late)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !k, !row) -> (!q, !row, !q)
  return %twice, %swa#0 : !q, !q
}

// CHECK-LABEL: func.func @static_length
// CHECK: nsa.local_attention
func.func @static_length(
    %q: !q, %kc: !k, %lse: !row, %k: tensor<1x80x2x32xf16>, %v: tensor<1x80x2x32xf16>) -> (!q, !q) {
  %length = arith.constant 80 : index
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, tensor<1x80x2x32xf16>, tensor<1x80x2x32xf16>) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, tensor<1x80x2x32xf16>, tensor<1x80x2x32xf16>, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// Lists ranked for other positions hold other blocks.
// CHECK-LABEL: func.func @other_static_length
// CHECK: nsa.window_attention
func.func @other_static_length(
    %q: !q, %kc: !k, %lse: !row, %k: tensor<1x80x2x32xf16>, %v: tensor<1x80x2x32xf16>) -> (!q, !q) {
  %length = arith.constant 79 : index
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, tensor<1x80x2x32xf16>, tensor<1x80x2x32xf16>) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, tensor<1x80x2x32xf16>, tensor<1x80x2x32xf16>, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @unknown_length
// CHECK: nsa.window_attention
func.func @unknown_length(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %length2: index) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length2)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @length_of_the_queries
// CHECK: nsa.window_attention
func.func @length_of_the_queries(%q: !q, %kc: !k, %lse: !row, %k: !k, %v: !k) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %q, %one : !q
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @lists_of_other_sequences
// CHECK: nsa.window_attention
func.func @lists_of_other_sequences(
    %q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %cu: !bounds, %cu2: !bounds) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length, %cu, %cu2)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0>}
      : (!q, !k, !row, index, !bounds, !bounds) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %cu, %cu)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (!q, !k, !k, !bounds, !bounds) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %cu, %cu)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1>}
      : (!q, !k, !k, !lists, !bounds, !bounds) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @lists_of_other_blocks
// CHECK: nsa.window_attention
func.func @lists_of_other_blocks(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 32, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @given_lists
// CHECK: nsa.window_attention
func.func @given_lists(%q: !q, %k: !k, %v: !k, %lists: !lists) -> (!q, !q) {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @ranking_is_cut
// CHECK: nsa.window_attention
func.func @ranking_is_cut(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %counts: !counts) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length, %counts)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, index, !counts) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @selection_is_cut
// CHECK: nsa.window_attention
func.func @selection_is_cut(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %counts: !counts) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %counts)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !counts) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @some_slots_unread
// CHECK: nsa.window_attention
func.func @some_slots_unread(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 3, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @two_slots
// CHECK: nsa.window_attention
func.func @two_slots(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> tensor<1x?x2x2xi32>
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 2, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, tensor<1x?x2x2xi32>) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @has_forced_blocks_already
// CHECK: nsa.window_attention
func.func @has_forced_blocks_already(
    %q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %forced: !q, %forced_lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists, %forced, %forced_lse)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists, !q, !row) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @short_window
// CHECK: nsa.window_attention
func.func @short_window(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 31, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @other_queries
// CHECK: nsa.window_attention
func.func @other_queries(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %q2: !q) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q2, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @other_keys
// CHECK: nsa.window_attention
func.func @other_keys(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %k2: !k) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k2, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @other_values
// CHECK: nsa.window_attention
func.func @other_values(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %v2: !k) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v2)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @other_scale
// CHECK: nsa.window_attention
func.func @other_scale(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.25, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @other_boundaries
// CHECK: nsa.window_attention
func.func @other_boundaries(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row, %cu: !bounds) -> (!q, !q) {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %cu, %cu)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (!q, !k, !k, !bounds, !bounds) -> (!q, !row, !q)
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  return %swa#0, %slc#0 : !q, !q
}

// CHECK-LABEL: func.func @window_adds_the_selection
// CHECK: nsa.window_attention
func.func @window_adds_the_selection(%q: !q, %k: !k, %v: !k, %kc: !k, %lse: !row) -> !q {
  %one = arith.constant 1 : index
  %length = tensor.dim %k, %one : !k
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !lists) -> (!q, !row, !q)
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %slc#0)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0>}
      : (!q, !k, !k, !q) -> (!q, !row, !q)
  return %swa#0 : !q
}
