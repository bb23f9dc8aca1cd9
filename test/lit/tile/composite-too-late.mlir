// RUN: trilith-opt %s --tile-synchronize --verify-diagnostics
// RUN: trilith-opt %s --tile-to-simt --verify-diagnostics

func.func @pool(%x: tensor<1x8x1x16xf16>) -> tensor<1x2x1x16xf16> {
  // expected-error @below {{run composite-to-tile first}}
  %pooled = "nsa.compress"(%x) {block_size = 4, operandSegmentSizes = array<i32: 1, 0>}
      : (tensor<1x8x1x16xf16>) -> tensor<1x2x1x16xf16>
  return %pooled : tensor<1x2x1x16xf16>
}
