// RUN: trilith-opt %s --split-input-file --composite-to-tile=target=sm_90a --pretty | grep -E "func.func|tile.launch" | filecheck %s
// RUN: trilith-opt %s --split-input-file --composite-to-tile=target=gfx950 --pretty | grep -E "func.func|tile.launch" | filecheck %s

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

// CHECK-LABEL: func.func @tuned
// CHECK-NEXT: tile.launch @kda_intra_persistent
func.func @tuned(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

// CHECK-LABEL: func.func @float16
// CHECK-NEXT: tile.launch @kda_intra_general
func.func @float16(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x64xbf16>
!g = tensor<?x?x2x64xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

// CHECK-LABEL: func.func @narrow
// CHECK-NEXT: tile.launch @kda_intra_general
func.func @narrow(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x32xf32>

// CHECK-LABEL: func.func @short_chunks
// CHECK-NEXT: tile.launch @kda_intra_general
func.func @short_chunks(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

// CHECK-LABEL: func.func @unbounded_gates
// CHECK-NEXT: tile.launch @kda_intra_general
func.func @unbounded_gates(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = false}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}
