// RUN: trilith-opt %s --nsa-decompose --verify-diagnostics

!q = tensor<1x?x8x32xf16>
!indices = tensor<1x?x8x4xi32>

func.func @lists_of_another_type(%q: !q, %lists: tensor<1x?x8x4xi64>) -> !indices {
  // expected-error @+1 {{can give 'block_indices' back only if it is tensor<1x?x8x4xi32>}}
  %0:2 = "nsa.attention"(%q, %q, %q, %lists)
      {block_size = 16, slots = 4, window = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 1, 0, 0, 0>}
      : (!q, !q, !q, tensor<1x?x8x4xi64>) -> (!q, !indices)
  return %0#1 : !indices
}
