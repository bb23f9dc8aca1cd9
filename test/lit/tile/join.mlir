// RUN: trilith-opt %s --tile-join --canonicalize --cse --pretty | filecheck %s
// RUN: trilith-opt %s --tile-join --tile-infer-layouts --tile-pipeline --canonicalize --cse --tile-allocate \
// RUN:   --tile-synchronize --pretty | filecheck %s --check-prefix=SCHEDULED

module attributes {trilith.target = "sm_90a"} {
  "tile.kernel"() ({
  ^bb0(%tiles: memref<?x64xf16>, %flags: memref<?xi32>):
    %zero = arith.constant 0 : i32
    %first = arith.constant 2 : i32
    %rows = arith.constant 64 : i32
    %item = "tile.program_id"() : () -> i32
    %row = arith.muli %item, %rows : i32
    %ones = arith.constant dense<1.0> : tensor<64x64xf16>
    %box = "tile.view"(%tiles, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    "tile.store"(%ones, %box) : (tensor<64x64xf16>, !tile.box<tensor<64x64xf16>>) -> ()
    %place = arith.addi %item, %first : i32
    "tile.raise_flag"(%flags, %place) : (memref<?xi32>, i32) -> ()
  }) {sym_name = "make", warps = 4} : () -> ()

  "tile.kernel"() ({
  ^bb0(%tiles: memref<?x64xf16>, %flags: memref<?xi32>, %result: memref<?x64xf16>):
    %ring = "tile.ring"() {depth = 2} : () -> !tile.queue<tensor<64x64xf16>>
    %zero = arith.constant 0 : i32
    %first = arith.constant 2 : i32
    %rows = arith.constant 64 : i32
    %item = "tile.program_id"() : () -> i32
    %row = arith.muli %item, %rows : i32
    %place = arith.addi %item, %first : i32
    "tile.await_flag"(%flags, %place) : (memref<?xi32>, i32) -> ()
    %from = "tile.view"(%tiles, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<64x64xf16>>):
      "tile.copy"(%from, %slot) : (!tile.box<tensor<64x64xf16>>, !tile.shared<tensor<64x64xf16>>) -> ()
    }) : (!tile.queue<tensor<64x64xf16>>) -> ()
    %filled = "tile.consume"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    "tile.discard"(%from) : (!tile.box<tensor<64x64xf16>>) -> ()
    %t = "tile.load"(%filled) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    "tile.release"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> ()
    %to = "tile.view"(%result, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    "tile.store"(%t, %to) : (tensor<64x64xf16>, !tile.box<tensor<64x64xf16>>) -> ()
  }) {sym_name = "take", warps = 8, producer_registers = 24, beside = 32} : () -> ()

  func.func @joined(%tiles: memref<?x64xf16>, %flags: memref<?xi32>, %result: memref<?x64xf16>, %count: index) {
    "tile.launch"(%count, %tiles, %flags) {kernel = @make, operandSegmentSizes = array<i32: 1, 2>}
      : (index, memref<?x64xf16>, memref<?xi32>) -> ()
    "tile.launch"(%count, %tiles, %flags, %result) {kernel = @take, operandSegmentSizes = array<i32: 1, 3>}
      : (index, memref<?x64xf16>, memref<?xi32>, memref<?x64xf16>) -> ()
    return
  }

  func.func @other_flags(%tiles: memref<?x64xf16>, %flags: memref<?xi32>, %others: memref<?xi32>, %count: index) {
    "tile.launch"(%count, %tiles, %flags) {kernel = @make, operandSegmentSizes = array<i32: 1, 2>}
      : (index, memref<?x64xf16>, memref<?xi32>) -> ()
    "tile.launch"(%count, %tiles, %others, %tiles) {kernel = @take, operandSegmentSizes = array<i32: 1, 3>}
      : (index, memref<?x64xf16>, memref<?xi32>, memref<?x64xf16>) -> ()
    return
  }
}

// The first workgroups to start part into teams, which share the first launch's items. The rest are the second's.
// CHECK-LABEL: tile.kernel @make__take{{.*}} warps=12
// CHECK:       tile.ticket
// CHECK:       scf.if
// CHECK-NEXT:  tile.teams{{.*}} count=3, warps=4
// CHECK:       scf.for
// CHECK-NOT:   cached_percent
// CHECK:       tile.raise_flag
// CHECK:       tile.atomic_add
// CHECK:       } else {
// CHECK-NEXT:  tile.teams{{.*}} count=1, warps=8, producer_registers=24
// CHECK:       tile.await_flag
// CHECK-COUNT-2: tile.view{{.*}}cached_percent=0
// CHECK-LABEL: func.func @joined
// CHECK:       plan.multiprocessors
// CHECK:       tile.launch{{.*}}@make__take
// CHECK-NOT:   tile.launch
// CHECK-LABEL: func.func @other_flags
// CHECK-NEXT:  tile.launch{{.*}}@make{{\b}}
// CHECK-NEXT:  tile.launch{{.*}}@take

// A barrier stands before the flag. The producer waits for it, and a third role discards each box when it has landed.
// SCHEDULED-LABEL: tile.kernel @make__take
// SCHEDULED:      tile.view
// SCHEDULED:      tile.barrier
// SCHEDULED-NEXT: tile.raise_flag
// SCHEDULED:      %[[FULL:.*]] = tile.mbarriers depth=2, arrivals=1,
// SCHEDULED:      %[[EMPTY:.*]] = tile.mbarriers depth=2, arrivals=9,
// SCHEDULED:      tile.role first_warp=0, warps=8, registers=240 {
// SCHEDULED-NOT:  flag
// SCHEDULED:      tile.role first_warp=8, warps=1, registers=24 {
// SCHEDULED:      tile.await_flag
// SCHEDULED:      tile.tensor_copy
// SCHEDULED:      tile.role first_warp=9, warps=1, registers=24 {
// SCHEDULED:      tile.await mbarriers=%[[FULL]]
// SCHEDULED-NEXT: tile.discard
// SCHEDULED-NEXT: tile.arrive mbarriers=%[[EMPTY]]
