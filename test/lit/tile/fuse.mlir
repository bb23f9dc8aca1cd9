// RUN: trilith-opt %s --tile-fuse --canonicalize --cse --pretty > %t
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix=PROLOGUE < %t
// RUN: filecheck %s --check-prefix=UPDATE < %t
// RUN: filecheck %s --check-prefix=EPILOGUE < %t

// The guests see rows of 96 channels, or of 48. The anchors see two heads of 48, in boxes of 64 or of 32.
!wide = memref<?x96xf32>
!flat = memref<?x96xf16>
!heads = memref<?x2x48xf16>
!rows = memref<?x48xf16>
!head = !tile.box<tensor<1x1x64xf16>>
!half = !tile.box<tensor<1x1x32xf16>>

module attributes {trilith.stage = "tile", trilith.target = "sm_80"} {
  // Elementwise: y = f16(x).
  "tile.kernel"() ({
  ^bb0(%x: !wide, %y: !flat):
    %zero = arith.constant 0 : i32
    %four = arith.constant 4 : i32
    %item = "tile.program_id"() : () -> i32
    %row = arith.muli %item, %four : i32
    %from = "tile.view"(%x, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!wide, i32, i32) -> !tile.box<tensor<4x128xf32>>
    %to = "tile.view"(%y, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!flat, i32, i32) -> !tile.box<tensor<4x128xf16>>
    %tile = "tile.load"(%from) : (!tile.box<tensor<4x128xf32>>) -> tensor<4x128xf32>
    %rounded = arith.truncf %tile : tensor<4x128xf32> to tensor<4x128xf16>
    "tile.store"(%rounded, %to) : (tensor<4x128xf16>, !tile.box<tensor<4x128xf16>>) -> ()
  }) {sym_name = "round", warps = 1} : () -> ()

  // In place: state += state, and y = state.
  "tile.kernel"() ({
  ^bb0(%state: !flat, %y: !flat):
    %zero = arith.constant 0 : i32
    %row = "tile.program_id"() : () -> i32
    %held = "tile.view"(%state, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!flat, i32, i32) -> !tile.box<tensor<1x128xf16>>
    %to = "tile.view"(%y, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!flat, i32, i32) -> !tile.box<tensor<1x128xf16>>
    %old = "tile.load"(%held) : (!tile.box<tensor<1x128xf16>>) -> tensor<1x128xf16>
    %new = arith.addf %old, %old : tensor<1x128xf16>
    "tile.store"(%new, %held) : (tensor<1x128xf16>, !tile.box<tensor<1x128xf16>>) -> ()
    "tile.store"(%new, %to) : (tensor<1x128xf16>, !tile.box<tensor<1x128xf16>>) -> ()
  }) {sym_name = "double", warps = 1} : () -> ()

  // Row-wise: y = the running sums of x.
  "tile.kernel"() ({
  ^bb0(%x: !rows, %y: !rows):
    %zero = arith.constant 0 : i32
    %two = arith.constant 2 : i32
    %item = "tile.program_id"() : () -> i32
    %row = arith.muli %item, %two : i32
    %from = "tile.view"(%x, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!rows, i32, i32) -> !tile.box<tensor<2x64xf16>>
    %to = "tile.view"(%y, %row, %zero) {operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (!rows, i32, i32) -> !tile.box<tensor<2x64xf16>>
    %tile = "tile.load"(%from) : (!tile.box<tensor<2x64xf16>>) -> tensor<2x64xf16>
    %sums = "tile.scan"(%tile) {axis = 1} : (tensor<2x64xf16>) -> tensor<2x64xf16>
    "tile.store"(%sums, %to) : (tensor<2x64xf16>, !tile.box<tensor<2x64xf16>>) -> ()
  }) {sym_name = "sums", warps = 1} : () -> ()

  // An anchor whose workgroups each copy a head through shared memory.
  "tile.kernel"() ({
  ^bb0(%x: !heads, %y: !heads):
    %zero = arith.constant 0 : i32
    %two = arith.constant 2 : i32
    %item = "tile.program_id"() : () -> i32
    %row = arith.divui %item, %two : i32
    %head = arith.remui %item, %two : i32
    %from = "tile.view"(%x, %row, %head, %zero) {operandSegmentSizes = array<i32: 1, 3, 0, 0>}
      : (!heads, i32, i32, i32) -> !head
    %to = "tile.view"(%y, %row, %head, %zero) {operandSegmentSizes = array<i32: 1, 3, 0, 0>}
      : (!heads, i32, i32, i32) -> !head
    %stage = "tile.alloc"() : () -> !tile.shared<tensor<1x64xf16>>
    %in = "tile.load"(%from) : (!head) -> tensor<1x64xf16>
    "tile.store"(%in, %stage) : (tensor<1x64xf16>, !tile.shared<tensor<1x64xf16>>) -> ()
    %out = "tile.load"(%stage) : (!tile.shared<tensor<1x64xf16>>) -> tensor<1x64xf16>
    "tile.store"(%out, %to) : (tensor<1x64xf16>, !head) -> ()
  }) {sym_name = "whole", warps = 2} : () -> ()

  // One in which two workgroups load the same head, and each stores a part of it.
  "tile.kernel"() ({
  ^bb0(%x: !heads, %y: !heads):
    %zero = arith.constant 0 : i32
    %two = arith.constant 2 : i32
    %width = arith.constant 32 : i32
    %item = "tile.program_id"() : () -> i32
    %rest = arith.divui %item, %two : i32
    %part = arith.remui %item, %two : i32
    %row = arith.divui %rest, %two : i32
    %head = arith.remui %rest, %two : i32
    %first = arith.muli %part, %width : i32
    %from = "tile.view"(%x, %row, %head, %zero) {operandSegmentSizes = array<i32: 1, 3, 0, 0>}
      : (!heads, i32, i32, i32) -> !head
    %to = "tile.view"(%y, %row, %head, %first) {operandSegmentSizes = array<i32: 1, 3, 0, 0>}
      : (!heads, i32, i32, i32) -> !half
    %in = "tile.load"(%from) : (!head) -> tensor<1x64xf16>
    %out = "tile.slice"(%in) {offsets = array<i64: 0, 0>} : (tensor<1x64xf16>) -> tensor<1x32xf16>
    "tile.store"(%out, %to) : (tensor<1x32xf16>, !half) -> ()
  }) {sym_name = "parts", warps = 1} : () -> ()

  // The guest takes the anchor's box. It keeps within the head, rounds as it did, and gives zeros past the head's end.
  // PROLOGUE-LABEL: tile.kernel @round__whole(
  // PROLOGUE:       tile.view {{.*}}limits={{.*}}1x64xf32
  // PROLOGUE:       %[[ROUNDED:.*]] = arith.truncf {{.*}}1x64xf16
  // PROLOGUE:       %[[PADDED:.*]] = arith.select %{{\w+}}, %[[ROUNDED]],
  // PROLOGUE-NEXT:  tile.store {{.*}}%[[PADDED]], {{.*}}%stage
  // CHECK-LABEL: func.func @prologue
  // CHECK:       memref.alloc
  // CHECK-NOT:   memref.alloc
  // CHECK-NOT:   tile.launch @round{{ }}
  // CHECK:       tile.launch @round__whole{{ }}
  // CHECK-NEXT:  return
  func.func @prologue(%x: !wide) -> !heads {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : !wide
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %four = arith.constant 4 : index
    %three = arith.constant 3 : index
    %more = arith.addi %n, %three : index
    %fours = arith.divui %more, %four : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%fours, %x, %between) {kernel = @round, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !wide, !flat) -> ()
    "tile.launch"(%heads, %view, %y) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %y : !heads
  }

  // A buffer that has another user is still written.
  // CHECK-LABEL: func.func @kept
  // CHECK:       %between = memref.alloc
  // CHECK:       tile.launch @round__whole_2 {{.*}}%between
  // CHECK-NEXT:  return %between
  func.func @kept(%x: !wide) -> (!flat, !heads) {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : !wide
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %four = arith.constant 4 : index
    %three = arith.constant 3 : index
    %more = arith.addi %n, %three : index
    %fours = arith.divui %more, %four : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%fours, %x, %between) {kernel = @round, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !wide, !flat) -> ()
    "tile.launch"(%heads, %view, %y) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %between, %y : !flat, !heads
  }

  // A guest that nothing else sees may run twice.
  // CHECK-LABEL: func.func @repeated
  // CHECK:       tile.launch @round__parts
  // CHECK-NEXT:  return
  func.func @repeated(%x: !wide) -> !heads {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : !wide
    %four = arith.constant 4 : index
    %halves = arith.muli %n, %four : index
    %three = arith.constant 3 : index
    %more = arith.addi %n, %three : index
    %fours = arith.divui %more, %four : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%fours, %x, %between) {kernel = @round, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !wide, !flat) -> ()
    "tile.launch"(%halves, %view, %y) {kernel = @parts, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %y : !heads
  }

  // The anchor loads each element once, so an update in place happens once. It waits for a barrier that is due.
  // UPDATE-LABEL: tile.kernel @double__whole(
  // UPDATE:       %[[NEW:.*]] = arith.addf {{.*}}1x64xf16
  // UPDATE:       tile.barrier
  // UPDATE-NEXT:  tile.store {{.*}}%[[NEW]],
  // UPDATE-NEXT:  tile.load source=%stage
  // CHECK-LABEL: func.func @update
  // CHECK:       tile.launch @double__whole
  // CHECK-NEXT:  return
  func.func @update(%state: !flat) -> !heads {
    %zero = arith.constant 0 : index
    %n = memref.dim %state, %zero : !flat
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%n, %state, %between) {kernel = @double, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !flat, !flat) -> ()
    "tile.launch"(%heads, %view, %y) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %y : !heads
  }

  // Here it would happen twice,
  // CHECK-LABEL: func.func @update_twice
  // CHECK:       tile.launch @double{{ }}
  // CHECK-NEXT:  tile.launch @parts{{ }}
  func.func @update_twice(%state: !flat) -> !heads {
    %zero = arith.constant 0 : index
    %n = memref.dim %state, %zero : !flat
    %four = arith.constant 4 : index
    %halves = arith.muli %n, %four : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%n, %state, %between) {kernel = @double, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !flat, !flat) -> ()
    "tile.launch"(%halves, %view, %y) {kernel = @parts, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %y : !heads
  }

  // and here, with a grid that is too short, not at all in some rows.
  // CHECK-LABEL: func.func @update_in_part
  // CHECK:       tile.launch @double{{ }}
  // CHECK-NEXT:  tile.launch @whole{{ }}
  func.func @update_in_part(%state: !flat) -> !heads {
    %zero = arith.constant 0 : index
    %n = memref.dim %state, %zero : !flat
    %two = arith.constant 2 : index
    %between = memref.alloc(%n) : !flat
    %y = memref.alloc(%n) : !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%n, %state, %between) {kernel = @double, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !flat, !flat) -> ()
    "tile.launch"(%two, %view, %y) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return %y : !heads
  }

  // The anchor overwrites what the guest reads.
  // CHECK-LABEL: func.func @hazard
  // CHECK:       tile.launch @double{{ }}
  // CHECK-NEXT:  tile.launch @whole{{ }}
  func.func @hazard(%state: !flat) {
    %zero = arith.constant 0 : index
    %n = memref.dim %state, %zero : !flat
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %between = memref.alloc(%n) : !flat
    %y = "plan.reshape"(%state, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    %view = "plan.reshape"(%between, %n) {operandSegmentSizes = array<i32: 1, 1>} : (!flat, index) -> !heads
    "tile.launch"(%n, %state, %between) {kernel = @double, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !flat, !flat) -> ()
    "tile.launch"(%heads, %view, %y) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    return
  }

  // A row-wise guest takes what the anchor stores, with zeros past the row's end as a load would give.
  // EPILOGUE-LABEL: tile.kernel @whole__sums(
  // EPILOGUE:       %[[PADDED:.*]] = arith.select %{{\w+}}, %out,
  // EPILOGUE:       %[[SUMS:.*]] = tile.scan {{.*}}%[[PADDED]]{{.*}}1x64xf16
  // EPILOGUE-NEXT:  tile.store {{.*}}%[[SUMS]],
  // EPILOGUE-NEXT:  }
  // CHECK-LABEL: func.func @epilogue
  // CHECK:       tile.launch @whole__sums
  // CHECK-NEXT:  return
  func.func @epilogue(%x: !heads) -> !rows {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : !heads
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %between = memref.alloc(%n) : !heads
    %y = memref.alloc(%heads) : !rows
    %view = "plan.reshape"(%between, %heads) {operandSegmentSizes = array<i32: 1, 1>} : (!heads, index) -> !rows
    "tile.launch"(%heads, %x, %between) {kernel = @whole, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    "tile.launch"(%n, %view, %y) {kernel = @sums, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !rows, !rows) -> ()
    return %y : !rows
  }

  // No workgroup of this anchor has a whole row.
  // CHECK-LABEL: func.func @parts_of_rows
  // CHECK:       tile.launch @parts{{ }}
  // CHECK-NEXT:  tile.launch @sums{{ }}
  func.func @parts_of_rows(%x: !heads) -> !rows {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : !heads
    %two = arith.constant 2 : index
    %heads = arith.muli %n, %two : index
    %four = arith.constant 4 : index
    %halves = arith.muli %n, %four : index
    %between = memref.alloc(%n) : !heads
    %y = memref.alloc(%heads) : !rows
    %view = "plan.reshape"(%between, %heads) {operandSegmentSizes = array<i32: 1, 1>} : (!heads, index) -> !rows
    "tile.launch"(%halves, %x, %between) {kernel = @parts, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !heads, !heads) -> ()
    "tile.launch"(%n, %view, %y) {kernel = @sums, operandSegmentSizes = array<i32: 1, 2>}
      : (index, !rows, !rows) -> ()
    return %y : !rows
  }
}
