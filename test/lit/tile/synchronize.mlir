// RUN: trilith-opt %s --tile-infer-layouts --tile-allocate --tile-synchronize --pretty | filecheck %s

// CHECK: trilith.stage = "scheduled"
module attributes {trilith.target = "sm_90a"} {
  // A read waits for other warps' writes, and not for other reads.
  // CHECK-LABEL: tile.kernel @read_after_write
  // CHECK: tile.store
  // CHECK-NEXT: tile.barrier{{$}}
  // CHECK-NEXT: tile.load
  // CHECK-NEXT: tile.load
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %turned = "tile.transpose"(%s) : (!tile.shared<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %s) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %0 = "tile.load"(%turned) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    %1 = "tile.load"(%s) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
  }) {sym_name = "read_after_write", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A warp that reads only what it wrote waits for its own lanes.
  // CHECK-LABEL: tile.kernel @within_warps
  // CHECK: tile.store
  // CHECK-NEXT: tile.barrier within_warp=true
  // CHECK-NEXT: tile.load
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %s) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %0 = "tile.load"(%s) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
  }) {sym_name = "within_warps", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // In a loop the write also waits for the read of the iteration before.
  // CHECK-LABEL: tile.kernel @round_a_loop
  // CHECK: scf.for
  // CHECK: tile.barrier{{$}}
  // CHECK-NEXT: tile.store
  // CHECK-NEXT: tile.barrier{{$}}
  // CHECK-NEXT: tile.load
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %turned = "tile.transpose"(%s) : (!tile.shared<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    scf.for %i = %n to %n step %n : i32 {
      "tile.store"(%t, %s) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
      %0 = "tile.load"(%turned) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    }
  }) {sym_name = "round_a_loop", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // wgmma sees ordinary writes only through a fence, which stays outside a loop that only reads.
  // CHECK-LABEL: tile.kernel @fenced
  // CHECK: tile.store
  // CHECK-NEXT: tile.fence
  // CHECK-NEXT: tile.barrier{{$}}
  // CHECK-NEXT: scf.for
  // CHECK-NOT: tile.barrier
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %s) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    scf.for %i = %n to %n step %n : i32 {
      %started = "tile.mma"(%s, %s) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
        : (!tile.shared<tensor<64x64xf16>>, !tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf32>
      %0 = "tile.wait"(%started) : (tensor<64x64xf32>) -> tensor<64x64xf32>
    }
  }) {sym_name = "fenced", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A tile waits for the one whose bytes it takes over.
  // CHECK-LABEL: tile.kernel @reused_bytes
  // CHECK: tile.load
  // CHECK-NEXT: tile.barrier{{$}}
  // CHECK-NEXT: tile.store
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %next = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %turned = "tile.transpose"(%s) : (!tile.shared<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    %0 = "tile.load"(%turned) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    "tile.store"(%0, %next) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
  }) {sym_name = "reused_bytes", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // Tiles with bytes of their own need nothing.
  // CHECK-LABEL: tile.kernel @apart
  // CHECK-NOT: tile.barrier
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %s = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %other = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %0 = "tile.load"(%s) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    "tile.store"(%0, %other) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %1 = "tile.load"(%s) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
  }) {sym_name = "apart", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
