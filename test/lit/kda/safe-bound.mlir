// RUN: trilith-opt %s --composite-to-tile=target=sm_80 | grep -o "pairs.bounded = [a-z]*" | filecheck %s

!x = tensor<?x?x1x16xbf16>
!b = tensor<?x?x1xbf16>
!h = tensor<?x1x16x16xbf16>

// A bound of -5 lets a run of tokens share a reference with no promise from the caller. A lower one does not.
// CHECK:      pairs.bounded = true
// CHECK-NEXT: pairs.bounded = false
func.func @bounds(%x: !x, %b: !b, %h: !h) -> (!x, !x) {
  %0:5 = "kda.inputs_backward"(%x, %x, %x, %x, %b, %h, %x, %x, %h, %x)
    {resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0>, scale = 1.0, gate_form = "bounded", lower_bound = -5.0,
     operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
    : (!x, !x, !x, !x, !b, !h, !x, !x, !h, !x) -> (!x, !x, !x, !x, !b)
  %1:5 = "kda.inputs_backward"(%x, %x, %x, %x, %b, %h, %x, %x, %h, %x)
    {resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0>, scale = 1.0, gate_form = "bounded", lower_bound = -5.5,
     operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>}
    : (!x, !x, !x, !x, !b, !h, !x, !x, !h, !x) -> (!x, !x, !x, !x, !b)
  return %0#3, %1#3 : !x, !x
}
