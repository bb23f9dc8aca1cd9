// RUN: trilith-opt %s --tile-allocate --pretty | filecheck %s

module attributes {trilith.target = "sm_90a"} {
  // Tiles that are live one after the other share their bytes.
  // CHECK-LABEL: tile.kernel @in_turn{{.*}} shared_bytes=8192 {
  // CHECK: tile.alloc offset=0 :
  // CHECK: tile.alloc offset=0 :
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %first = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %second = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %first) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %0 = "tile.load"(%first) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    "tile.store"(%0, %second) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
  }) {sym_name = "in_turn", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A view keeps its tile alive.
  // CHECK-LABEL: tile.kernel @together{{.*}} shared_bytes=16384 {
  // CHECK: tile.alloc offset=0 :
  // CHECK: tile.alloc offset=8192 :
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %first = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %second = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %first) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %view = "tile.transpose"(%first) : (!tile.shared<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    "tile.store"(%t, %second) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %0 = "tile.load"(%view) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
  }) {sym_name = "together", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // A tile that a loop uses lives through all of the loop.
  // CHECK-LABEL: tile.kernel @in_a_loop{{.*}} shared_bytes=16384 {
  // CHECK: tile.alloc offset=0 :
  // CHECK: tile.alloc offset=8192 :
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %first = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %second = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    scf.for %i = %n to %n step %n : i32 {
      %0 = "tile.load"(%first) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
      "tile.store"(%0, %second) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    }
  }) {sym_name = "in_a_loop", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // wgmma goes on reading until its wait.
  // CHECK-LABEL: tile.kernel @in_flight{{.*}} shared_bytes=16384 {
  // CHECK: tile.alloc offset=0 :
  // CHECK: tile.alloc offset=8192 :
  "tile.kernel"() ({
    %t = arith.constant dense<0.0> : tensor<64x64xf16>
    %first = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %second = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<64x64xf16>>
    %started = "tile.mma"(%first, %first) {instruction = "wgmma", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<64x64xf16>>, !tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf32>
    "tile.store"(%t, %second) : (tensor<64x64xf16>, !tile.shared<tensor<64x64xf16>>) -> ()
    %0 = "tile.wait"(%started) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  }) {sym_name = "in_flight", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  // Swizzled tiles need the most alignment, so they come first, and mbarriers last.
  // CHECK-LABEL: tile.kernel @aligned{{.*}} shared_bytes=16528 {
  // CHECK: tile.mbarriers{{.*}} offset=16512 :
  // CHECK: tile.alloc offset=16384 :
  // CHECK: tile.ring{{.*}} offset=0 :
  "tile.kernel"() ({
  ^bb0(%n: i32):
    %full = "tile.mbarriers"() {depth = 2, arrivals = 1, offset = -1} : () -> !tile.signals
    %small = "tile.alloc"() {offset = -1} : () -> !tile.shared<tensor<8x8xf16>>
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<64x64xf16>>
    %slot = "tile.slot"(%ring, %n) : (!tile.queue<tensor<64x64xf16>>, i32) -> !tile.shared<tensor<64x64xf16>>
    %t = arith.constant dense<0.0> : tensor<8x8xf16>
    "tile.store"(%t, %small) : (tensor<8x8xf16>, !tile.shared<tensor<8x8xf16>>) -> ()
    %0 = "tile.load"(%slot) : (!tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf16>
    %1 = "tile.load"(%small) : (!tile.shared<tensor<8x8xf16>>) -> tensor<8x8xf16>
  }) {sym_name = "aligned", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
}
