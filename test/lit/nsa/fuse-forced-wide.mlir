// RUN: trilith-opt %s --nsa-decompose --cse --nsa-fuse-forced --pretty | filecheck %s

// CHECK-LABEL: func.func @narrow
// CHECK: nsa.local_attention
// CHECK-LABEL: func.func @wide
// CHECK-NOT: nsa.local_attention
// CHECK: nsa.window_attention
// CHECK-NOT: nsa.local_attention

func.func @narrow(%x: tensor<1x64x1x128xf16>, %g: tensor<1x64x1xf16>) -> tensor<1x64x1x128xf16> {
  %o, %lists = "nsa.attention"(%x, %x, %x, %g, %g, %g) {
    block_size = 8, slots = 4, window = 16, scale = 1.0,
    operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>
  } : (tensor<1x64x1x128xf16>, tensor<1x64x1x128xf16>, tensor<1x64x1x128xf16>,
       tensor<1x64x1xf16>, tensor<1x64x1xf16>, tensor<1x64x1xf16>) -> (tensor<1x64x1x128xf16>, tensor<1x64x1x4xi32>)
  return %o : tensor<1x64x1x128xf16>
}

func.func @wide(%x: tensor<1x64x1x256xf16>, %g: tensor<1x64x1xf16>) -> tensor<1x64x1x256xf16> {
  %o, %lists = "nsa.attention"(%x, %x, %x, %g, %g, %g) {
    block_size = 8, slots = 4, window = 16, scale = 1.0,
    operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>
  } : (tensor<1x64x1x256xf16>, tensor<1x64x1x256xf16>, tensor<1x64x1x256xf16>,
       tensor<1x64x1xf16>, tensor<1x64x1xf16>, tensor<1x64x1xf16>) -> (tensor<1x64x1x256xf16>, tensor<1x64x1x4xi32>)
  return %o : tensor<1x64x1x256xf16>
}
