// RUN: trilith-opt %s --tile-infer-layouts --tile-pipeline --canonicalize --cse --tile-allocate --tile-synchronize \
// RUN:   --pretty | filecheck %s

// A transposed product goes to global memory through shared memory, and no warp waits for another on the way.
// CHECK:      tile.wait
// CHECK:      tile.store
// CHECK-NEXT: tile.barrier within_warp
// CHECK-NEXT: tile.load
// CHECK-NOT:  tile.barrier
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<64x64xf16>):
    %zero = arith.constant 0 : i32
    %ones = arith.constant dense<1.0> : tensor<64x64xf16>
    %started = "tile.mma"(%ones, %ones) {instruction = "m16n8k16", operandSegmentSizes = array<i32: 1, 1, 0>}
      : (tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<64x64xf32>
    %product = "tile.wait"(%started) : (tensor<64x64xf32>) -> tensor<64x64xf32>
    %rounded = arith.truncf %product : tensor<64x64xf32> to tensor<64x64xf16>
    %turned = "tile.transpose"(%rounded) : (tensor<64x64xf16>) -> tensor<64x64xf16>
    %in_rows = "tile.coalesce"(%turned) : (tensor<64x64xf16>) -> tensor<64x64xf16>
    %box = "tile.view"(%x, %zero, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<64x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    "tile.store"(%in_rows, %box) : (tensor<64x64xf16>, !tile.box<tensor<64x64xf16>>) -> ()
  }) {sym_name = "coalesced", warps = 4} : () -> ()
}
