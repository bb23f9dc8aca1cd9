// RUN: trilith-opt %s --nsa-fuse-gates --pretty | filecheck %s

!q = tensor<?x?x8x32xf16>
!k = tensor<?x?x2x32xf16>
!row = tensor<?x?x8xf32>
!indices = tensor<?x?x2x4xi32>

// The chain runs compressed, window, selected, whatever order the branches came in.
// CHECK-LABEL: func.func @three_branches
// CHECK-NEXT: %output, %lse, %attention = nsa.compressed_attention q=%q, k=%pooled, v=%pooled, key_length=%length, gate=%g_cmp, block_size=16
// CHECK-NEXT: %select_blocks = nsa.select_blocks q=%q, k=%pooled, lse=%lse, key_length=%length, block_size=16
// CHECK-NEXT: %output_1, %lse_1, %attention_1 = nsa.window_attention q=%q, k=%k, v=%v, gate=%g_swa, addend=%output, window=64
// CHECK-NEXT: %output_2, %lse_2, %attention_2 = nsa.selected_attention q=%q, k=%k, v=%v, block_indices=%select_blocks, gate=%g_slc, addend=%output_1, block_size=16
// CHECK-NEXT: return %output_2, %lse_1 :
func.func @three_branches(
    %q: !q, %k: !k, %v: !k, %pooled: !k, %length: index, %g_cmp: !row, %g_slc: !row, %g_swa: !row) -> (!q, !row) {
  %cmp:3 = "nsa.compressed_attention"(%q, %pooled, %pooled, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %lists = "nsa.select_blocks"(%q, %pooled, %cmp#1, %length)
      {block_size = 16, entry_length = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !row, index) -> !indices
  %slc:3 = "nsa.selected_attention"(%q, %k, %v, %lists)
      {block_size = 16, slots = 4, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !indices) -> (!q, !row, !q)
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%cmp#0, %slc#0, %swa#0, %g_cmp, %g_slc, %g_swa) {operandSegmentSizes = array<i32: 3, 3>}
      : (!q, !q, !q, !row, !row, !row) -> !q
  return %sum, %swa#1 : !q, !row
}

// CHECK-LABEL: func.func @branch_sinks_below_its_gate
// CHECK-NEXT: %gate = arith.mulf %root, %root :
// CHECK-NEXT: %output, %lse, %attention = nsa.window_attention q=%q, k=%k, v=%v, gate=%gate, window=64
// CHECK-NEXT: return %output :
func.func @branch_sinks_below_its_gate(%q: !q, %k: !k, %v: !k, %root: !row) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %gate = arith.mulf %root, %root : !row
  %sum = "nsa.gated_combine"(%swa#0, %gate) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @gate_depends_on_the_branch
// CHECK: nsa.gated_combine
func.func @gate_depends_on_the_branch(%q: !q, %k: !k, %v: !k) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %gate = arith.mulf %swa#1, %swa#1 : !row
  %sum = "nsa.gated_combine"(%swa#0, %gate) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @gate_is_a_later_branchs_lse
// CHECK: nsa.gated_combine
func.func @gate_is_a_later_branchs_lse(%q: !q, %k: !k, %v: !k, %gate: !row) -> !q {
  %near:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 8, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %far:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%near#0, %far#0, %far#1, %gate) {operandSegmentSizes = array<i32: 2, 2>}
      : (!q, !q, !row, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @branch_has_another_use
// CHECK-NEXT: %output, %lse, %attention = nsa.window_attention q=%q, k=%k, v=%v, gate=%gate, window=64
// CHECK-NEXT: return %output, %attention :
func.func @branch_has_another_use(%q: !q, %k: !k, %v: !k, %gate: !row) -> (!q, !q) {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%swa#0, %gate) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum, %swa#0 : !q, !q
}

// CHECK-LABEL: func.func @branch_is_gated_already
// CHECK: nsa.gated_combine
func.func @branch_is_gated_already(%q: !q, %k: !k, %v: !k, %gate: !row) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v, %gate)
      {window = 64, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}
      : (!q, !k, !k, !row) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%swa#0, %gate) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @branch_is_an_argument
// CHECK: nsa.gated_combine
func.func @branch_is_an_argument(%branch: !q, %gate: !row) -> !q {
  %sum = "nsa.gated_combine"(%branch, %gate) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @early_user_waits_for_the_gate
// CHECK-NEXT: %late = arith.mulf %root, %root :
// CHECK-NEXT: %output, %lse, %attention = nsa.window_attention q=%q, k=%k, v=%v, gate=%late, window=32
// CHECK-NEXT: %twice = arith.addf %attention, %attention :
// CHECK-NEXT: return %output, %twice :
func.func @early_user_waits_for_the_gate(%q: !q, %k: !k, %v: !k, %root: !row) -> (!q, !q) {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %twice = arith.addf %swa#0, %swa#2 : !q
  %late = arith.mulf %root, %root : !row
  %sum = "nsa.gated_combine"(%swa#0, %late) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum, %twice : !q, !q
}

// CHECK-LABEL: func.func @earlier_branch_reads_a_later_ones_attention
// CHECK: nsa.gated_combine
func.func @earlier_branch_reads_a_later_ones_attention(
    %q: !q, %k: !k, %v: !k, %kc: !k, %vc: !k, %length: index, %gate: !row) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %cmp:3 = "nsa.compressed_attention"(%swa#0, %kc, %vc, %length)
      {block_size = 16, stride = 16, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, index) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%swa#0, %cmp#0, %gate, %gate) {operandSegmentSizes = array<i32: 2, 2>}
      : (!q, !q, !row, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @branch_counts_twice
// CHECK: nsa.gated_combine
func.func @branch_counts_twice(%q: !q, %k: !k, %v: !k, %gate: !row, %gate2: !row) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %sum = "nsa.gated_combine"(%swa#0, %swa#0, %gate, %gate2) {operandSegmentSizes = array<i32: 2, 2>}
      : (!q, !q, !row, !row) -> !q
  return %sum : !q
}

// CHECK-LABEL: func.func @gate_has_side_effects
// CHECK: nsa.gated_combine
func.func @gate_has_side_effects(%q: !q, %k: !k, %v: !k) -> !q {
  %swa:3 = "nsa.window_attention"(%q, %k, %v)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>}
      : (!q, !k, !k) -> (!q, !row, !q)
  %late = func.call @next_gate() : () -> !row
  %sum = "nsa.gated_combine"(%swa#0, %late) {operandSegmentSizes = array<i32: 1, 1>}
      : (!q, !row) -> !q
  return %sum : !q
}

func.func private @next_gate() -> !row
