// RUN: trilith-opt %s --composite-to-tile --pretty | filecheck %s

// The estimator takes three kernels. The first hands the weights' gradient to the others.

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>
!weights = tensor<1x?x2x4xf32>

// CHECK-LABEL: func.func @estimate
// CHECK:       %[[WEIGHTS:.*]] = memref.alloc({{.*}}) : memref<1x?x2x4xf32>
// CHECK:       tile.launch @nsa_block_weights
// CHECK:       %[[DQ:.*]] = memref.alloc({{.*}}) : memref<1x?x8x32xf16>
// CHECK:       %[[DLSE:.*]] = memref.alloc({{.*}}) : memref<1x?x8xf32>
// CHECK:       plan.reshape source=%[[WEIGHTS]]
// CHECK:       tile.launch @nsa_importance_dq
// CHECK:       tile.launch @nsa_importance_dk
// CHECK:       return %[[DQ]], %{{.*}}, %[[DLSE]]
func.func @estimate(%q: !q, %k: !k, %entries: !k, %lse: !row, %lists: !lists, %length: index) -> (!q, !k, !row) {
  %d = "nsa.block_weights_backward"(%q, %k, %k, %q, %lse, %q, %lists)
      {block_size = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> !weights
  %0:3 = "nsa.importance_backward"(%q, %entries, %lse, %lists, %d, %length)
      {block_size = 16, entry_length = 8, stride = 4, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !row, !lists, !weights, index) -> (!q, !k, !row)
  return %0#0, %0#1, %0#2 : !q, !k, !row
}
