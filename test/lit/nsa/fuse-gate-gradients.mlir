// RUN: trilith-opt %s --differentiate --nsa-decompose --nsa-fuse-gate-gradients --pretty | filecheck %s

!x = tensor<1x?x2x32xf16>
!gate = tensor<1x?x2xf16>
!lse = tensor<1x?x2xf32>

// The first branch takes its gate. The second has another use, so its gradient is a sum. Each adds to the other's dq.
// CHECK-LABEL: func.func @windows_backward
// CHECK-NOT:     gate=%g
// CHECK:         nsa.gate_backward {{.*}}gate=%h
// CHECK:         grad.sum
// CHECK:         nsa.window_attention_backward {{.*}}window=64
// CHECK-NEXT:    nsa.window_attention_backward {{.*}}gate=%g, dq_addend={{.*}}window=8
// CHECK-NEXT:    return
func.func @windows(%q: !x, %k: !x, %v: !x, %g: !gate, %h: !gate) -> (!x, !x) {
  %near:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 8, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>} : (!x, !x, !x) -> (!x, !lse, !x)
  %far:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>} : (!x, !x, !x) -> (!x, !lse, !x)
  %sum = "nsa.gated_combine"(%near#0, %far#0, %g, %h) {operandSegmentSizes = array<i32: 2, 2>}
      : (!x, !x, !gate, !gate) -> !x
  return %sum, %far#0 : !x, !x
}
