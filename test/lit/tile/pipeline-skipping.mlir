// RUN: trilith-opt %s --tile-infer-layouts --tile-pipeline --pretty | filecheck %s

!slot = !tile.shared<tensor<64x128xf16>>
!ring = !tile.queue<tensor<64x128xf16>>
!box = !tile.box<tensor<64x128xf16>>

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x128xf16>, %n: i32, %y: memref<?x128xf16>):
    %zero = arith.constant 0 : i32
    %step = arith.constant 64 : i32
    %keys = "tile.ring"() {depth = 3, offset = -1} : () -> !ring
    %values = "tile.ring"() {depth = 3, offset = -1} : () -> !ring
    scf.for %row = %zero to %n step %step : i32 {
      %from = "tile.view"(%x, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x128xf16>, i32, i32) -> !box
      "tile.produce"(%keys) ({
      ^bb0(%slot: !slot):
        "tile.copy"(%from, %slot) : (!box, !slot) -> ()
      }) : (!ring) -> ()
      "tile.produce"(%values) ({
      ^bb0(%slot: !slot):
        "tile.copy"(%from, %slot) : (!box, !slot) -> ()
      }) : (!ring) -> ()
      %key = "tile.consume"(%keys) : (!ring) -> !slot
      %value = "tile.consume"(%values) : (!ring) -> !slot
      %wanted = arith.cmpi ne, %row, %step : i32
      scf.if %wanted {
        %a = "tile.load"(%key) : (!slot) -> tensor<64x128xf16>
        %b = "tile.load"(%value) : (!slot) -> tensor<64x128xf16>
        %sum = arith.addf %a, %b : tensor<64x128xf16>
        %to = "tile.view"(%y, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
          : (memref<?x128xf16>, i32, i32) -> !box
        "tile.store"(%sum, %to) : (tensor<64x128xf16>, !box) -> ()
      }
      "tile.release"(%keys) : (!ring) -> ()
      "tile.release"(%values) : (!ring) -> ()
    }
  }) {sym_name = "k", warps = 8, producer_registers = 40, resident = 1, shared_bytes = 0} : () -> ()
}

// Rings that advance together share one counter, and only the branch that reads the slots has a fence.
// CHECK:      scf.for {{.*}} iter_args(%[[USE:[a-z0-9_]+]] = %{{[a-z0-9_]+}}) -> (i32)
// CHECK:      tile.await mbarriers=%{{.*}}, count=%[[USE]]
// CHECK:      tile.await mbarriers=%{{.*}}, count=%[[USE]]
// CHECK:      scf.if
// CHECK:      tile.store
// CHECK-NEXT: tile.fence
// CHECK-NEXT: }
// CHECK-NEXT: tile.barrier within_warp=true
// CHECK-NEXT: tile.arrive mbarriers=%{{.*}}, count=%[[USE]]
// CHECK-NEXT: tile.arrive mbarriers=%{{.*}}, count=%[[USE]]
