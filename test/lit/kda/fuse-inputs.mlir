// RUN: trilith-opt %s --kda-fuse-inputs --pretty | filecheck %s

!q = tensor<1x?x2x32xf16>
!v = tensor<1x?x4x16xf16>
!g = tensor<1x?x4x32xf16>
!beta = tensor<1x?x4xf16>
!state = tensor<?x4x32x16xf32>
!a = tensor<4xf32>
!gates = tensor<1x?x4x32xf32>
!betas = tensor<1x?x4xf32>

// CHECK-LABEL: func.func @all_three
// CHECK-NEXT: %output, %final_state = kda.recurrent q=%q, k=%k, v=%v, g=%g, beta=%beta, a_log=%a, gate_form="softplus"{{.*}} normalize=true, beta_form="sigmoid"
// CHECK-NEXT: return %output :
func.func @all_three(%q: !q, %k: !q, %v: !v, %g: !g, %beta: !beta, %a: !a) -> !v {
  %nq = "kda.normalize"(%q) : (!q) -> !q
  %nk = "kda.normalize"(%k) : (!q) -> !q
  %gates = "kda.gate"(%g, %a)
      {gate_form = "softplus", lower_bound = 0.0, operandSegmentSizes = array<i32: 1, 1, 0>} : (!g, !a) -> !gates
  %betas = "kda.strength"(%beta) {beta_form = "sigmoid"} : (!beta) -> !betas
  %out:2 = "kda.recurrent"(%nq, %nk, %v, %gates, %betas)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !q, !v, !gates, !betas) -> (!v, !state)
  return %out#0 : !v
}

// The norm is of both or of neither. A gate that is used elsewhere is fused, and stays too.
// CHECK-LABEL: func.func @some
// CHECK-NEXT: %normalize = kda.normalize x=%k
// CHECK-NEXT: %gates = kda.gate
// CHECK-NEXT: %output, %final_state = kda.recurrent q=%q, k=%normalize, v=%v, g=%g, beta=%beta, a_log=%a
// CHECK-NOT:      normalize=true
// CHECK-NEXT: return %output, %gates :
func.func @some(%q: !q, %k: !q, %v: !v, %g: !g, %beta: !beta, %a: !a) -> (!v, !gates) {
  %nq = "kda.normalize"(%q) : (!q) -> !q
  %nk = "kda.normalize"(%k) : (!q) -> !q
  %gates = "kda.gate"(%g, %a)
      {gate_form = "softplus", lower_bound = 0.0, operandSegmentSizes = array<i32: 1, 1, 0>} : (!g, !a) -> !gates
  %betas = "kda.strength"(%beta) {beta_form = "sigmoid"} : (!beta) -> !betas
  %out:2 = "kda.recurrent"(%q, %nk, %v, %gates, %betas)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !q, !v, !gates, !betas) -> (!v, !state)
  return %out#0, %gates : !v, !gates
}

// An op that has a transform of its own cannot take a second.
// CHECK-LABEL: func.func @twice
// CHECK-NEXT: %normalize = kda.normalize x=%q
// CHECK-NEXT: %normalize_0 = kda.normalize x=%k
// CHECK-NEXT: %gates = kda.gate
// CHECK-NEXT: %strength = kda.strength
// CHECK-NEXT: kda.recurrent q=%normalize, k=%normalize_0, v=%v, g=%gates, beta=%strength, gate_form="bounded"
func.func @twice(%q: !q, %k: !q, %v: !v, %g: !g, %beta: !beta, %a: !a) -> !v {
  %nq = "kda.normalize"(%q) : (!q) -> !q
  %nk = "kda.normalize"(%k) : (!q) -> !q
  %gates = "kda.gate"(%g, %a)
      {gate_form = "softplus", lower_bound = 0.0, operandSegmentSizes = array<i32: 1, 1, 0>} : (!g, !a) -> !gates
  %betas = "kda.strength"(%beta) {beta_form = "sigmoid"} : (!beta) -> !betas
  %out:2 = "kda.recurrent"(%nq, %nk, %v, %gates, %betas)
      {scale = 0.5, normalize = true, gate_form = "bounded", lower_bound = -1.0, beta_form = "sigmoid",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !q, !v, !gates, !betas) -> (!v, !state)
  return %out#0 : !v
}
