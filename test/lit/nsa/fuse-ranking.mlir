// RUN: trilith-opt %s --nsa-fuse-ranking --pretty | filecheck %s

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!counts = tensor<1x?x2xi32>
!bounds = tensor<?xi32>

// CHECK-LABEL: func.func @every_result_and_operand
// CHECK-NEXT: %output, %lse_1, %attention, %indices = nsa.ranked_attention q=%q, k=%kc, v=%vc, key_length=%length, block_counts=%counts, gate=%gate, addend=%rest, cu_seqlens_q=%cu, cu_seqlens_k=%cu, cu_entries=%entries, block_size=16
// CHECK-NEXT: return %output, %lse_1, %attention, %indices :
func.func @every_result_and_operand(
    %q: !q, %kc: !k, %vc: !k, %length: index, %gate: !row, %rest: !q, %cu: !bounds, %entries: !bounds,
    %counts: !counts) -> (!q, !row, !q, !lists) {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %gate, %rest, %cu, %cu, %entries)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1>}
      : (!q, !k, !k, index, !row, !q, !bounds, !bounds, !bounds) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %counts, %cu, %cu, %entries)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1>}
      : (!q, !k, !row, index, !counts, !bounds, !bounds, !bounds) -> !lists
  return %cmp#0, %cmp#1, %cmp#2, %lists : !q, !row, !q, !lists
}

// CHECK-LABEL: func.func @counts_come_after_a_user_of_the_branch
// CHECK-NEXT: %more = arith.addi %counts, %counts :
// CHECK-NEXT: %output, %lse_1, %attention, %indices = nsa.ranked_attention q=%q, k=%kc, v=%vc, key_length=%length, block_counts=%more, block_size=16
// CHECK-NEXT: %twice = arith.addf %output, %output :
func.func @counts_come_after_a_user_of_the_branch(
    %q: !q, %kc: !k, %vc: !k, %length: index, %counts: !counts) -> (!q, !lists) {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %twice = arith.addf %cmp#0, %cmp#0 : !q
  %more = arith.addi %counts, %counts : !counts
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %more)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, index, !counts) -> !lists
  return %twice, %lists : !q, !lists
}

// CHECK-LABEL: func.func @second_ranking_stays
// CHECK-NEXT: %output, %lse_1, %attention, %indices = nsa.ranked_attention
// CHECK-NEXT: %select_blocks = nsa.select_blocks q=%q, k=%kc, lse=%lse_1, key_length=%length, block_counts=%counts, block_size=16
// CHECK-NEXT: return %indices, %select_blocks :
func.func @second_ranking_stays(%q: !q, %kc: !k, %vc: !k, %length: index, %counts: !counts) -> (!lists, !lists) {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  %few = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %counts)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, index, !counts) -> !lists
  return %lists, %few : !lists, !lists
}

// CHECK-LABEL: func.func @counts_depend_on_the_branch
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @counts_depend_on_the_branch(%q: !k, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!k, !k, !k, index) -> (!k, tensor<1x?x2xf32>, !k)
  %own = arith.fptosi %cmp#1 : tensor<1x?x2xf32> to !counts
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %own)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!k, !k, tensor<1x?x2xf32>, index, !counts) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_lse
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_lse(%q: !q, %kc: !k, %vc: !k, %length: index, %lse: !row) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %lse, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_queries
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_queries(%q: !q, %kc: !k, %vc: !k, %length: index, %q2: !q) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q2, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_keys
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_keys(%q: !q, %kc: !k, %vc: !k, %length: index, %k2: !k) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %k2, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_length
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_length(%q: !q, %kc: !k, %vc: !k, %length: index, %length2: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length2)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_scale
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_scale(%q: !q, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.25,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_query_boundaries
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_query_boundaries(%q: !q, %kc: !k, %vc: !k, %length: index, %cu: !bounds, %cu2: !bounds) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %cu, %cu)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 1, 0>}
      : (!q, !k, !k, index, !bounds, !bounds) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %cu2, %cu)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0>}
      : (!q, !k, !row, index, !bounds, !bounds) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_key_boundaries
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_key_boundaries(%q: !q, %kc: !k, %vc: !k, %length: index, %cu: !bounds, %cu2: !bounds) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %cu, %cu)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 1, 0>}
      : (!q, !k, !k, index, !bounds, !bounds) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %cu, %cu2)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0>}
      : (!q, !k, !row, index, !bounds, !bounds) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @other_entry_starts
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @other_entry_starts(%q: !q, %kc: !k, %vc: !k, %length: index, %cu: !bounds, %entries: !bounds) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length, %cu, %cu, %entries)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 1, 1>}
      : (!q, !k, !k, index, !bounds, !bounds, !bounds) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length, %cu, %cu)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1, 0>}
      : (!q, !k, !row, index, !bounds, !bounds) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @branch_has_longer_entries
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @branch_has_longer_entries(%q: !q, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 32, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @branch_has_another_stride
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @branch_has_another_stride(%q: !q, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 8, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @entries_overlap
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @entries_overlap(%q: !q, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 8, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 8, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @group_of_three
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @group_of_three(%q: tensor<1x?x6x32xf16>, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<1x?x6x32xf16>, !k, !k, index) -> (tensor<1x?x6x32xf16>, tensor<1x?x6xf32>, tensor<1x?x6x32xf16>)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x?x6x32xf16>, !k, tensor<1x?x6xf32>, index) -> !lists
  return %lists : !lists
}

// CHECK-LABEL: func.func @group_wider_than_a_warp
// CHECK: nsa.compressed_attention
// CHECK: nsa.select_blocks
func.func @group_wider_than_a_warp(%q: tensor<1x?x64x32xf16>, %kc: !k, %vc: !k, %length: index) -> !lists {
  %cmp:3 = "nsa.compressed_attention"(%q, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<1x?x64x32xf16>, !k, !k, index) -> (tensor<1x?x64x32xf16>, tensor<1x?x64xf32>, tensor<1x?x64x32xf16>)
  %lists = "nsa.select_blocks"(%q, %kc, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x?x64x32xf16>, !k, tensor<1x?x64xf32>, index) -> !lists
  return %lists : !lists
}
