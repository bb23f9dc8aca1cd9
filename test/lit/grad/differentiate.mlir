// RUN: trilith-opt %s --differentiate --pretty | filecheck %s
// RUN: trilith-opt %s --differentiate="arguments=1 results=1" --pretty | filecheck %s --check-prefix=STATE
// RUN: trilith-opt %s --kda-fuse-inputs --differentiate --pretty | filecheck %s --check-prefix=FUSED

!x = tensor<1x?x2x32xf16>
!gates = tensor<1x?x2x32xf32>
!beta = tensor<1x?x2xf16>
!state = tensor<?x2x32x32xf32>

// The gates are saved, x gets the sum of its three gradients, and beta gets none.
// CHECK-LABEL: func.func @layer_forward
// CHECK:         return %output, %final_state, %gates :
// CHECK-LABEL: func.func @layer_backward
// CHECK-SAME:    trilith.gradients = array<i64: 0, 1>, trilith.saved = array<i64: 1, 0, 5, 2>
// CHECK:         kda.chunk_backward
// CHECK:         kda.gate_backward {{.*}}d_gates=%dg
// CHECK:         grad.sum terms=[%dq, %dk, %dv]

// STATE-LABEL: func.func @layer_backward
// STATE:         %[[ZEROS:.*]] = grad.zeros
// STATE:         kda.chunk_backward {{.*}}d_output=%[[ZEROS]]
// STATE-NOT:     grad.sum

// FUSED-NOT:   kda.gate
// FUSED:       return %output, %final_state :
// FUSED:       kda.chunk_backward {{.*}}bounded
// FUSED-NOT:   kda.gate
func.func @layer(%x: !x, %raw: !x, %beta: !beta) -> (!x, !state) {
  %gates = "kda.gate"(%raw) {gate_form = "bounded", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (!x) -> !gates
  %fixed = "grad.detach"(%beta) : (!beta) -> !beta
  %output, %final_state = "kda.chunk"(%x, %x, %x, %gates, %fixed)
      {scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!x, !x, !x, !gates, !beta) -> (!x, !state)
  return %output, %final_state : !x, !state
}
