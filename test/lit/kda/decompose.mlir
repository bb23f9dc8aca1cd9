// RUN: trilith-opt %s --kda-decompose | filecheck %s
// RUN: trilith-opt %s --kda-decompose --kda-fuse-inputs --composite-to-tile \
// RUN:   | grep -E "func.func|tile.launch" | filecheck %s --check-prefix=KERNELS

!q = tensor<1x?x2x32xf16>
!v = tensor<1x?x4x16xf16>
!g = tensor<1x?x4x32xf16>
!beta = tensor<1x?x4xf16>
!state = tensor<?x4x32x16xf32>

// CHECK-LABEL: func.func @raw_inputs
// CHECK-NEXT: %[[Q:.*]] = "kda.normalize"(%arg0)
// CHECK-NEXT: %[[K:.*]] = "kda.normalize"(%arg1)
// CHECK-NEXT: %[[G:.*]] = "kda.gate"(%arg3, %arg5) {gate_form = "bounded", lower_bound = -5.0
// CHECK-NEXT: %[[B:.*]] = "kda.strength"(%arg4) {beta_form = "doubled_sigmoid"}
// CHECK-NEXT: %[[P:.*]]:8 = "kda.prepare"(%[[Q]], %[[K]], %[[G]], %[[B]])
// CHECK-NOT:      {{_form|normalize}} =
// CHECK-SAME:     safe_gate = true, scale = 5.000000e-01
// CHECK-NEXT: %[[S:.*]]:4 = "kda.scan"(%[[P]]#0, %[[P]]#1, %[[P]]#2, %[[P]]#3, %[[P]]#4, %[[P]]#7, %[[P]]#5, %arg2, %arg6)
// CHECK-NEXT: return %[[S]]#0, %[[S]]#1
// KERNELS-LABEL: func.func @raw_inputs
// KERNELS-NEXT: kernel = @kda_prepare
// KERNELS-NEXT: kernel = @kda_scan
func.func @raw_inputs(%q: !q, %k: !q, %v: !v, %g: !g, %beta: !beta, %a: tensor<4xf32>, %state: !state) -> (!v, !state) {
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta, %a, %state)
      {scale = 0.5, normalize = true, gate_form = "bounded", lower_bound = -5.0, beta_form = "doubled_sigmoid",
       safe_gate = true, split = false, state_v_first = false,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 0>}
      : (!q, !q, !v, !g, !beta, tensor<4xf32>, !state) -> (!v, !state)
  return %0#0, %0#1 : !v, !state
}

!wide = tensor<1x?x4x32xf32>
!square = tensor<?x4x32x32xf32>

// The initial state enters through the segments' starts. An f32 solver has no remainder.
// CHECK-LABEL: func.func @split
// CHECK-NEXT: %[[P:.*]]:8 = "kda.prepare"(%arg0, %arg0, %arg1, %arg2, %arg4)
// CHECK-NEXT: %[[STARTS:.*]] = "kda.segment_starts"(%[[P]]#1, %[[P]]#2, %[[P]]#4, %[[P]]#5, %arg0, %arg3, %arg4)
// CHECK-NEXT: "kda.scan"(%[[P]]#0, %[[P]]#1, %[[P]]#2, %[[P]]#3, %[[P]]#4, %[[P]]#5, %arg0, %arg4, %[[STARTS]])
// KERNELS-LABEL: func.func @split
// KERNELS-NEXT: kernel = @kda_prepare
// KERNELS-NEXT: kernel = @kda_summarize
// KERNELS-NEXT: kernel = @kda_chain
// KERNELS-NEXT: kernel = @kda_scan
func.func @split(%x: !wide, %g: !wide, %beta: !beta, %state: !square, %bounds: tensor<?xi32>) -> !wide {
  %0:2 = "kda.chunk"(%x, %x, %x, %g, %beta, %state, %bounds)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       safe_gate = false, split = true, state_v_first = true,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 1>}
      : (!wide, !wide, !wide, !wide, !beta, !square, tensor<?xi32>) -> (!wide, !square)
  return %0#0 : !wide
}
