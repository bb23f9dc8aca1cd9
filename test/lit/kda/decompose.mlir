// RUN: trilith-opt %s --kda-decompose --pretty | filecheck %s
// RUN: trilith-opt %s --kda-decompose --kda-fuse-inputs --composite-to-tile --pretty \
// RUN:   | grep -E "func.func|tile.launch" | filecheck %s --check-prefix=KERNELS

!q = tensor<1x?x2x32xf16>
!v = tensor<1x?x4x16xf16>
!g = tensor<1x?x4x32xf16>
!beta = tensor<1x?x4xf16>
!state = tensor<?x4x32x16xf32>

// CHECK-LABEL: func.func @raw_inputs
// CHECK-NEXT: %normalize = kda.normalize x=%q
// CHECK-NEXT: %normalize_0 = kda.normalize x=%k
// CHECK-NEXT: %strength = kda.strength beta=%beta, beta_form="doubled_sigmoid"
// CHECK-NEXT: %gates = kda.gate g=%g, a_log=%a, gate_form="bounded", lower_bound=-5.0
// CHECK-NEXT: %queries, %read_keys, %write_keys, %scores, %solver, %decays, %inverse, %remainder = kda.prepare q=%normalize, k=%normalize_0, g=%gates, beta=%strength, scale=0.5, safe_gate=true
// CHECK-NEXT: %output, %final_state, %states, %updates = kda.scan queries=%queries, read_keys=%read_keys, write_keys=%write_keys, scores=%scores, solver=%solver, remainder=%remainder, decays=%decays, v=%v, initial_state=%state :
// CHECK-NEXT: return %output, %final_state :
// KERNELS-LABEL: func.func @raw_inputs
// KERNELS-NEXT: tile.launch @kda_prepare
// KERNELS-NEXT: tile.launch @kda_scan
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
// CHECK-NEXT: %queries, %read_keys, %write_keys, %scores, %solver, %decays, %inverse, %remainder = kda.prepare q=%x, k=%x, g=%g, beta=%beta, cu_seqlens=%bounds, scale=0.5
// CHECK-NEXT: %segment_starts = kda.segment_starts read_keys=%read_keys, write_keys=%write_keys, solver=%solver, decays=%decays, v=%x, initial_state=%state, cu_seqlens=%bounds, state_v_first=true
// CHECK-NEXT: kda.scan queries=%queries, read_keys=%read_keys, write_keys=%write_keys, scores=%scores, solver=%solver, decays=%decays, v=%x, cu_seqlens=%bounds, starts=%segment_starts, state_v_first=true
// KERNELS-LABEL: func.func @split
// KERNELS-NEXT: tile.launch @kda_prepare
// KERNELS-NEXT: tile.launch @kda_summarize
// KERNELS-NEXT: tile.launch @kda_chain
// KERNELS-NEXT: tile.launch @kda_scan
func.func @split(%x: !wide, %g: !wide, %beta: !beta, %state: !square, %bounds: tensor<?xi32>) -> !wide {
  %0:2 = "kda.chunk"(%x, %x, %x, %g, %beta, %state, %bounds)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       safe_gate = false, split = true, state_v_first = true,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 1>}
      : (!wide, !wide, !wide, !wide, !beta, !square, tensor<?xi32>) -> (!wide, !square)
  return %0#0 : !wide
}
