// RUN: trilith-opt %s --nsa-decompose | filecheck %s

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!gate = tensor<1x?x8xf32>
!indices = tensor<1x?x2x4xi32>
!counts = tensor<1x?x2xi32>
!bounds = tensor<?xi32>

// CHECK-LABEL: func.func @three_branches
// CHECK-NEXT: %[[KC:.*]] = "nsa.compress"(%arg1) {block_size = 16
// CHECK-NEXT: %[[VC:.*]] = "nsa.compress"(%arg2) {block_size = 16
// CHECK:      %[[LENGTH:.*]] = tensor.dim %arg1, %c1
// CHECK-NEXT: %[[CMP:.*]]:3 = "nsa.compressed_attention"(%arg0, %[[KC]], %[[VC]], %[[LENGTH]])
// CHECK-NEXT: %[[LISTS:.*]] = "nsa.select_blocks"(%arg0, %[[KC]], %[[CMP]]#1, %[[LENGTH]])
// CHECK-NEXT: %[[SWA:.*]]:3 = "nsa.window_attention"(%arg0, %arg1, %arg2)
// CHECK-SAME:     scale = 5.000000e-01 : f64, window = 64
// CHECK-NEXT: %[[SLC:.*]]:3 = "nsa.selected_attention"(%arg0, %arg1, %arg2, %[[LISTS]])
// CHECK-NEXT: %[[SUM:.*]] = "nsa.gated_combine"(%[[CMP]]#0, %[[SWA]]#0, %[[SLC]]#0, %arg3, %arg5, %arg4)
// CHECK-NEXT: return %[[SUM]], %[[LISTS]]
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
// CHECK-NEXT: "nsa.compress"(%arg1, %arg7)
// CHECK-NEXT: "nsa.compress"(%arg2, %arg7)
// CHECK:      %[[CMP:.*]]:3 = "nsa.compressed_attention"({{.*}}, %arg6, %arg7)
// CHECK-NEXT: %[[LISTS:.*]] = "nsa.select_blocks"({{.*}}, %arg5, %arg6, %arg7)
// CHECK-NEXT: %[[REST:.*]] = "nsa.gated_combine"(%[[CMP]]#0, %arg3)
// CHECK-NEXT: %[[SLC:.*]]:3 = "nsa.selected_attention"(%arg0, %arg1, %arg2, %[[LISTS]], %[[REST]], %arg6, %arg7)
// CHECK-SAME:     array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1>
// CHECK-NEXT: return %[[SLC]]#0
func.func @packed_without_window(
    %q: !q, %k: !k, %v: !k, %g_cmp: !gate, %g_swa: !gate, %counts: !counts, %cu_q: !bounds, %cu_k: !bounds) -> !q {
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %g_swa, %counts, %cu_q, %cu_k)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0, 1, 1, 1>}
      : (!q, !k, !k, !gate, !gate, !counts, !bounds, !bounds) -> (!q, !indices)
  return %0#0 : !q
}

// CHECK-LABEL: func.func @given_lists
// CHECK-NEXT: %[[SLC:.*]]:3 = "nsa.selected_attention"(%arg0, %arg1, %arg2, %arg3, %arg4)
// CHECK-SAME:     slots = 4
// CHECK-NEXT: return %[[SLC]]#0
func.func @given_lists(%q: !q, %k: !k, %v: !k, %lists: tensor<1x?x2x9xi64>, %counts: !counts) -> !q {
  %0:2 = "nsa.attention"(%q, %k, %v, %lists, %counts)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1, 1, 0, 0>}
      : (!q, !k, !k, tensor<1x?x2x9xi64>, !counts) -> (!q, !indices)
  return %0#0 : !q
}

// CHECK-LABEL: func.func @given_lists_override_top_n
// CHECK:      "nsa.compressed_attention"
// CHECK-NOT:  "nsa.select_blocks"
// CHECK:      %[[SLC:.*]]:3 = "nsa.selected_attention"(%arg0, %arg1, %arg2, %arg4,
// CHECK-NEXT: return %[[SLC]]#0, %arg4
func.func @given_lists_override_top_n(%q: !q, %k: !k, %v: !k, %g_cmp: !gate, %lists: !indices) -> (!q, !indices) {
  %0:2 = "nsa.attention"(%q, %k, %v, %g_cmp, %lists)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1, 0, 0, 0>}
      : (!q, !k, !k, !gate, !indices) -> (!q, !indices)
  return %0#0, %0#1 : !q, !indices
}
