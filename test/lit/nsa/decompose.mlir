// RUN: trilith-opt %s --nsa-decompose --pretty | filecheck %s

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!gate = tensor<1x?x8xf32>
!indices = tensor<1x?x2x4xi32>
!counts = tensor<1x?x2xi32>
!bounds = tensor<?xi32>

// CHECK-LABEL: func.func @three_branches
// CHECK-NEXT: %compress = nsa.compress x=%k, block_size=16
// CHECK-NEXT: %compress_0 = nsa.compress x=%v, block_size=16
// CHECK:      %dim = tensor.dim %k, %c1
// CHECK-NEXT: %output, %lse, %attention = nsa.compressed_attention q=%q, k=%compress, v=%compress_0, key_length=%dim, block_size=16
// CHECK-NEXT: %select_blocks = nsa.select_blocks q=%q, k=%compress, lse=%lse, key_length=%dim, block_size=16
// CHECK-NEXT: %output_1, %lse_1, %attention_1 = nsa.window_attention q=%q, k=%k, v=%v, window=64, scale=0.5
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%select_blocks, block_size=16
// CHECK-NEXT: %gated_combine = nsa.gated_combine branches=[%output, %output_1, %output_2], gates=[%g_cmp, %g_swa, %g_slc]
// CHECK-NEXT: return %gated_combine, %select_blocks :
func.func @three_branches(%q: !q, %k: !k, %v: !k, %g_cmp: !gate, %g_slc: !gate, %g_swa: !gate) -> (!q, !indices) {
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %g_slc, %g_swa)
      {block_size = 16, slots = 4, window = 64, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k, !gate, !gate, !gate) -> (!q, !indices)
  return %0#0, %0#1 : !q, !indices
}

// A window of 0 is off although it has a gate, and without g_slc the selection branch adds the rest to itself.
// The counts cut the ranked lists, and keys are pooled by their own boundaries.
// CHECK-LABEL: func.func @packed_without_window
// CHECK-NEXT: nsa.compress x=%k, cu_seqlens=%cu_k, block_size=16
// CHECK-NEXT: nsa.compress x=%v, cu_seqlens=%cu_k, block_size=16
// CHECK:      %output, %lse, %attention = nsa.compressed_attention q=%q, k=%compress, v=%compress_0, key_length=%dim, cu_seqlens_q=%cu_q, cu_seqlens_k=%cu_k
// CHECK-NEXT: %select_blocks = nsa.select_blocks q=%q, k=%compress, lse=%lse, key_length=%dim, block_counts=%counts, cu_seqlens_q=%cu_q, cu_seqlens_k=%cu_k
// CHECK-NEXT: %gated_combine = nsa.gated_combine branches=[%output], gates=[%g_cmp]
// CHECK-NEXT: %output_1, %lse_1, %attention_1 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%select_blocks, addend=%gated_combine, cu_seqlens_q=%cu_q, cu_seqlens_k=%cu_k, block_size=16
// CHECK-NEXT: return %output_1 :
func.func @packed_without_window(
    %q: !q, %k: !k, %v: !k, %g_cmp: !gate, %g_swa: !gate, %counts: !counts, %cu_q: !bounds, %cu_k: !bounds) -> !q {
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %g_swa, %counts, %cu_q, %cu_k)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0, 1, 1, 1>}
      : (!q, !k, !k, !gate, !gate, !counts, !bounds, !bounds) -> (!q, !indices)
  return %0#0 : !q
}

// CHECK-LABEL: func.func @given_lists
// CHECK-NEXT: %output, %lse, %attention = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%lists, block_counts=%counts{{.*}} slots=4
// CHECK-NEXT: return %output :
func.func @given_lists(%q: !q, %k: !k, %v: !k, %lists: tensor<1x?x2x9xi64>, %counts: !counts) -> !q {
  %0:2 = "nsa.attention"(%q, %k, %v, %lists, %counts)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1, 1, 0, 0>}
      : (!q, !k, !k, tensor<1x?x2x9xi64>, !counts) -> (!q, !indices)
  return %0#0 : !q
}

// CHECK-LABEL: func.func @given_lists_override_top_n
// CHECK:      nsa.compressed_attention
// CHECK-NOT:  nsa.select_blocks
// CHECK:      %output_1, %lse_1, %attention_1 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%lists, addend=%gated_combine, block_size=16
// CHECK-NEXT: return %output_1, %lists :
func.func @given_lists_override_top_n(%q: !q, %k: !k, %v: !k, %g_cmp: !gate, %lists: !indices) -> (!q, !indices) {
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %lists)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 0, 0, 0>}
      : (!q, !k, !k, !gate, !indices) -> (!q, !indices)
  return %0#0, %0#1 : !q, !indices
}
