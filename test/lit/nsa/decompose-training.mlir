// RUN: trilith-opt %s --nsa-decompose --pretty | filecheck %s

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!gate = tensor<1x?x8xf32>
!lse = tensor<1x?x8xf32>
!indices = tensor<1x?x2x4xi32>

// Nothing is pooled, and each branch reads its own keys and values.
// CHECK-LABEL: func.func @general
// CHECK-NEXT: arith.constant
// CHECK-NEXT: tensor.dim
// CHECK-NEXT: %output, %lse, %attention = nsa.compressed_attention q=%q, k=%k_cmp, v=%v_cmp, key_length=%dim, block_size=8, stride=4
// CHECK-NEXT: %select_blocks = nsa.select_blocks q=%q, k=%k_cmp, lse=%lse, key_length=%dim, block_size=16, entry_length=8, stride=4
// CHECK-NEXT: %output_1, {{.*}} = nsa.window_attention q=%q, k=%k_swa, v=%v_swa, window=64
// CHECK-NEXT: %output_2, {{.*}} = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%select_blocks
// CHECK-NEXT: %gated_combine = nsa.gated_combine branches=[%output, %output_1, %output_2]
// CHECK-NEXT: return %gated_combine :
func.func @general(%q: !q, %k: !k, %v: !k, %g: !gate, %k_cmp: !k, %v_cmp: !k, %k_swa: !k, %v_swa: !k) -> !q {
  %0:2 = "nsa.general_attention"(%q, %k, %v, %g, %g, %g, %k_cmp, %v_cmp, %k_swa, %v_swa)
      {block_size = 16, slots = 4, window = 64, scale = 0.5, entry_length = 8, stride = 4,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1, 0>}
      : (!q, !k, !k, !gate, !gate, !gate, !k, !k, !k, !k) -> (!q, !indices)
  return %0#0 : !q
}

// What the backward op reads comes from the primitives that compute it anyway.
// CHECK-LABEL: func.func @saving
// CHECK-NEXT: %compress = nsa.compress x=%k
// CHECK:      %output, %lse, %attention = nsa.compressed_attention q=%q, k=%compress,
// CHECK-NEXT: %select_blocks = nsa.select_blocks
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention
// CHECK-NEXT: %gated_combine = nsa.gated_combine branches=[%output, %output_2], gates=[%g_cmp, %g_slc]
// CHECK-NEXT: return %gated_combine, %select_blocks, %compress, %attention, %lse, %attention_2, %lse_2 :
func.func @saving(%q: !q, %k: !k, %v: !k, %g_cmp: !gate, %g_slc: !gate) -> (!q, !indices, !k, !q, !lse, !q, !lse) {
  %0:10 = "nsa.saving_attention"(%q, %k, %v, %g_cmp, %g_slc)
      {block_size = 16, slots = 4, window = 0, scale = 0.5, entry_length = 16, stride = 16,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !gate, !gate) -> (!q, !indices, !k, !k, !q, !lse, !q, !lse, !q, !lse)
  return %0#0, %0#1, %0#2, %0#4, %0#5, %0#8, %0#9 : !q, !indices, !k, !q, !lse, !q, !lse
}

// With the saved tensors nothing is computed again, and each op adds the gradients so far to its own.
// CHECK-LABEL: func.func @backward
// CHECK-NEXT: arith.constant
// CHECK-NEXT: tensor.dim
// CHECK-NEXT: %dq, %dk, %dv, %d_gate = nsa.compressed_attention_backward q=%q, k=%k_pooled, v=%v_pooled, attention=%o_cmp, lse=%lse_cmp, d_output=%d_output, gate=%g_cmp
// CHECK-NEXT: %compress_backward = nsa.compress_backward x=%k, d_result=%dk
// CHECK-NEXT: %compress_backward_0 = nsa.compress_backward x=%v, d_result=%dv
// CHECK-NEXT: %dq_1, %dk_1, %dv_1, %d_gate_1 = nsa.selected_attention_backward q=%q, k=%k, v=%v, attention=%o_slc, lse=%lse_slc
// CHECK-SAME:   dq_addend=%dq, dk_addend=%compress_backward, dv_addend=%compress_backward_0, block_indices=%lists{{.*}} trilith.distinct
// CHECK-NEXT: return %dq_1, %dk_1, %dv_1, %d_gate :
func.func @backward(
    %q: !q, %k: !k, %v: !k, %g_cmp: !gate, %lists: !indices, %k_pooled: !k, %v_pooled: !k,
    %o_cmp: !q, %o_slc: !q, %lse_cmp: !lse, %lse_slc: !lse, %d_output: !q) -> (!q, !k, !k, !gate) {
  %0:4 = "nsa.attention_backward"(
      %q, %k, %v, %g_cmp, %lists, %k_pooled, %v_pooled, %o_cmp, %o_slc, %lse_cmp, %lse_slc, %d_output)
      {block_size = 16, slots = 4, window = 0, scale = 0.5, entry_length = 16, stride = 16,
       resultSegmentSizes = array<i32: 1, 1, 1, 1>,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1, 0, 1, 1>}
      : (!q, !k, !k, !gate, !indices, !k, !k, !q, !q, !lse, !lse, !q) -> (!q, !k, !k, !gate)
  return %0#0, %0#1, %0#2, %0#3 : !q, !k, !k, !gate
}

// The branches' gradients come first, and then the gates'.
// CHECK-LABEL: func.func @combine_backward
// CHECK-NEXT: %[[A:.*]], %[[G_A:.*]] = nsa.gate_backward branch=%a, gate=%g_a, d_output=%d
// CHECK-NEXT: %[[B:.*]], %[[G_B:.*]] = nsa.gate_backward branch=%b, gate=%g_b, d_output=%d
// CHECK-NEXT: return %[[A]], %[[B]], %[[G_A]], %[[G_B]] :
func.func @combine_backward(%a: !q, %b: !q, %g_a: !gate, %g_b: !gate, %d: !q) -> (!q, !q, !gate, !gate) {
  %0:4 = "nsa.gated_combine_backward"(%a, %b, %g_a, %g_b, %d)
      {operandSegmentSizes = array<i32: 2, 2, 1>, resultSegmentSizes = array<i32: 4>}
      : (!q, !q, !gate, !gate, !q) -> (!q, !q, !gate, !gate)
  return %0#0, %0#1, %0#2, %0#3 : !q, !q, !gate, !gate
}
