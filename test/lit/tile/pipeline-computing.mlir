// RUN: sed 's/TARGET/sm_90a/; s/PRODUCER/56/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=ROLES
// RUN: sed 's/TARGET/sm_80/; s/PRODUCER/0/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --canonicalize --cse --pretty | filecheck %s --check-prefix=INLINE

module attributes {trilith.target = "TARGET"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32, %y: memref<?x64xf16>):
    %zero = arith.constant 0 : i32
    %step = arith.constant 64 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<64x64xf16>>
    scf.for %row = %zero to %n step %step : i32 {
      %from = "tile.view"(%x, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
      "tile.produce"(%ring) ({
      ^bb0(%slot: !tile.shared<tensor<64x64xf16>>):
        %loaded = "tile.load"(%from) : (!tile.box<tensor<64x64xf16>>) -> tensor<64x64xf16>
        %squares = arith.mulf %loaded, %loaded : tensor<64x64xf16>
        "tile.store"(%squares, %slot) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
      }) : (!tile.queue<tensor<64x64xf16>>) -> ()
      %filled = "tile.consume"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
      %t = "tile.load"(%filled) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
      "tile.release"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> ()
      %to = "tile.view"(%y, %row, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
        : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
      "tile.store"(%t, %to) : (tensor<64x64xf16>, !tile.box<tensor<64x64xf16>>) -> ()
    }
  }) {sym_name = "k", warps = 8, producer_registers = PRODUCER, resident = 1, shared_bytes = 0} : () -> ()
}

// A producer that computes takes a whole warpgroup, each of whose warps signals.
// ROLES:      %[[FULL:.*]] = tile.mbarriers depth=2, arrivals=4 :
// ROLES:      %[[EMPTY:.*]] = tile.mbarriers depth=2, arrivals=8 :
// ROLES:      tile.role first_warp=0, warps=8, registers=224 {
// ROLES-NOT:  arith.mulf
// ROLES:      tile.role first_warp=8, warps=4, registers=56 {
// ROLES:      tile.await mbarriers=%[[EMPTY]], count=%[[FILL:.*]], previous=true
// ROLES:      arith.mulf
// ROLES-NEXT: tile.store
// ROLES-NEXT: tile.barrier within_warp=true
// ROLES-NEXT: tile.arrive mbarriers=%[[FULL]], count=%[[FILL]]

// Without roles it runs where it stands.
// INLINE-NOT:  tile.load
// INLINE:      scf.for
// INLINE:      %[[SLOT:.*]] = tile.slot
// INLINE:      %[[SQUARES:.*]] = arith.mulf
// INLINE-NEXT: tile.store value=%[[SQUARES]], destination=%[[SLOT]]
// INLINE-NEXT: tile.load source=%[[SLOT]]
