// RUN: trilith-opt %s --kda-decompose --cse --kda-fuse-inputs --pretty | filecheck %s

!x = tensor<1x8x2x32xf16>
!y = tensor<1x8x2x32xbf16>
!gates = tensor<1x8x2x32xf32>
!beta = tensor<1x8x2xf16>

// The two directions share their first stages. The gate is fused into those, and not into the last, whose dg is the
// gradient of the gate's result.
// CHECK-LABEL: func.func @training
// CHECK:     %gates = kda.gate g=%raw
// CHECK:     kda.prepare q=%x, k=%x, g=%raw
// CHECK:     = kda.scan queries
// CHECK-NOT: {{kda.prepare|kda.scan queries}}
// CHECK:     kda.scan_backward
// CHECK:     %0:5 = kda.inputs_backward q=%x, k=%x, v=%x, g=%gates
// CHECK:     return %output, %0#3
func.func @training(%x: !x, %raw: !x, %beta: !beta, %d_output: !x) -> (!x, !gates) {
  %g = "kda.gate"(%raw) {gate_form = "bounded", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (!x) -> !gates
  %output, %state = "kda.chunk"(%x, %x, %x, %g, %beta)
      {scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!x, !x, !x, !gates, !beta) -> (!x, tensor<?x2x32x32xf32>)
  %d:5 = "kda.chunk_backward"(%x, %x, %x, %g, %beta, %d_output)
      {scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0>,
       resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0>}
      : (!x, !x, !x, !gates, !beta, !x) -> (!x, !x, !x, !gates, !beta)
  return %output, %d#3 : !x, !gates
}

// Under beta's sigmoid, in a type with range, the scan gives dv. Nothing then needs the inverse, nor the last stage v.
// CHECK-LABEL: func.func @sigmoid
// CHECK:     %d_residuals = kda.scan_backward
// CHECK-NOT: inverse=
// CHECK:     kda.inputs_backward q=%y, k=%y, g=%y
// CHECK:     return %d_residuals
func.func @sigmoid(%y: !y, %beta: !beta) -> (!y, !beta) {
  %d:5 = "kda.chunk_backward"(%y, %y, %y, %y, %beta, %y)
      {scale = 0.5, beta_form = "sigmoid", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0>,
       resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0>}
      : (!y, !y, !y, !y, !beta, !y) -> (!y, !y, !y, !y, !beta)
  return %d#2, %d#4 : !y, !beta
}
