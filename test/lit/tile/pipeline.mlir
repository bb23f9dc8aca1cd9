// RUN: sed 's/TARGET/sm_90a/; s/PRODUCER/40/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=ROLES
// RUN: sed 's/TARGET/sm_90a/; s/PRODUCER/0/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=TMA
// RUN: sed 's/TARGET/sm_80/; s/PRODUCER/0/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=ASYNC
// RUN: sed 's/TARGET/gfx950/; s/PRODUCER/0/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=LDS
// RUN: sed 's/TARGET/sm_75/; s/PRODUCER/0/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=STAGED

module attributes {trilith.target = "TARGET"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x128xf16>, %n: i32, %y: memref<?x128xf16>):
    %zero = arith.constant 0 : i32
    %step = arith.constant 64 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<64x128xf16>>
    scf.for %row = %zero to %n step %step : i32 {
      %from = "tile.view"(%x, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x128xf16>, i32, i32) -> !tile.box<tensor<64x128xf16>>
      "tile.produce"(%ring) ({
      ^bb0(%slot: !tile.shared<tensor<64x128xf16>>):
        "tile.copy"(%from, %slot) : (!tile.box<tensor<64x128xf16>>, !tile.shared<tensor<64x128xf16>>) -> ()
      }) : (!tile.queue<tensor<64x128xf16>>) -> ()
      %filled = "tile.consume"(%ring) : (!tile.queue<tensor<64x128xf16>>) -> !tile.shared<tensor<64x128xf16>>
      %t = "tile.load"(%filled) : (!tile.shared<tensor<64x128xf16>>) -> tensor<64x128xf16>
      "tile.release"(%ring) : (!tile.queue<tensor<64x128xf16>>) -> ()
      %to = "tile.view"(%y, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x128xf16>, i32, i32) -> !tile.box<tensor<64x128xf16>>
      "tile.store"(%t, %to) : (tensor<64x128xf16>, !tile.box<tensor<64x128xf16>>) -> ()
    }
  }) {sym_name = "k", warps = 8, producer_registers = PRODUCER, resident = 1, shared_bytes = 0} : () -> ()
}

// With a producer role, one warp issues the copies, in step with the others through two sets of mbarriers.
// ROLES:      %[[FULL:.*]] = tile.mbarriers depth=2, arrivals=1 :
// ROLES:      %[[EMPTY:.*]] = tile.mbarriers depth=2, arrivals=8 :
// ROLES:      tile.role first_warp=0, warps=8, registers=232 {
// ROLES:      scf.for {{.*}} iter_args(%[[USE:.*]] = %c0_i32)
// ROLES:      tile.await mbarriers=%[[FULL]], count=%[[USE]]{{$}}
// ROLES-NEXT: tile.load
// ROLES-NEXT: tile.fence
// ROLES-NEXT: tile.barrier within_warp=true
// ROLES-NEXT: tile.arrive mbarriers=%[[EMPTY]], count=%[[USE]]
// ROLES:      tile.role first_warp=8, warps=1, registers=40 {
// ROLES:      scf.for {{.*}} iter_args(%[[FILL:.*]] = %c0_i32)
// ROLES:      tile.await mbarriers=%[[EMPTY]], count=%[[FILL]], previous=true, leader=true
// ROLES-NEXT: tile.tensor_copy {{.*}}, mbarriers=%[[FULL]], count=%[[FILL]]
// ROLES-NOT:  tile.store

// Without one, two copies start before the loop, and each iteration refills the slot that it has used.
// TMA:      %[[FULL:.*]] = tile.mbarriers depth=2, arrivals=1 :
// TMA:      tile.tensor_copy {{.*}}, mbarriers=%[[FULL]], count=%c0_i32
// TMA:      tile.tensor_copy {{.*}}, mbarriers=%[[FULL]], count=%c1_i32
// TMA:      scf.for %[[ROW:.*]] = %c0_i32 to %[[STOP:.*]] step %c64_i32 iter_args(%[[USE:.*]] = %c0_i32)
// TMA:      tile.await mbarriers=%[[FULL]], count=%[[USE]]
// TMA:      %[[NEXT:.*]] = arith.addi %[[USE]], %c2_i32
// TMA:      tile.load
// TMA:      %[[LATER:.*]] = arith.addi %[[ROW]], %c128_i32
// TMA:      scf.if
// TMA:      tile.tensor_copy {{.*}}, mbarriers=%[[FULL]], count=%[[NEXT]]

// cp.async counts whole copies. One past the end is issued too, with an origin that makes it read nothing.
// ASYNC-COUNT-2: tile.async_copy
// ASYNC:         scf.for
// ASYNC:         tile.copy_wait{{.*}} pending=1{{\b}}
// ASYNC:         tile.load
// ASYNC:         arith.select %{{.*}}, %c-1_i32
// ASYNC:         tile.async_copy
// ASYNC:         scf.yield
// ASYNC:         tile.copy_wait{{.*}} pending=0{{\b}}

// Direct-to-LDS loads count instructions, and this copy takes two in each warp.
// LDS-COUNT-2: tile.async_copy
// LDS:         scf.for
// LDS:         tile.copy_wait{{.*}} pending=2{{\b}}
// LDS:         tile.load
// LDS:         tile.async_copy
// LDS:         scf.yield
// LDS:         tile.copy_wait{{.*}} pending=0{{\b}}

// Through registers, the next tile is loaded before this one is used, and stored after.
// STAGED:      %[[BOX:.*]] = tile.view
// STAGED:      %[[SLOT:.*]] = tile.slot
// STAGED:      %[[FIRST:.*]] = tile.load source=%[[BOX]] :
// STAGED:      tile.store value=%[[FIRST]], destination=%[[SLOT]]{{$}}
// STAGED:      scf.for
// STAGED:      %[[FILLED:.*]] = tile.slot
// STAGED:      %[[BOX:.*]] = tile.view
// STAGED:      %[[NEXT:.*]] = tile.load source=%[[BOX]] :
// STAGED:      tile.load source=%[[FILLED]] :
// STAGED:      %[[SLOT:.*]] = tile.slot
// STAGED:      tile.store value=%[[NEXT]], destination=%[[SLOT]]{{$}}
