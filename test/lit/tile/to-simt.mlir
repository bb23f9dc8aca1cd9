// RUN: sed 's/TARGET/sm_90a/; s/INSTRUCTION/wgmma/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize \
// RUN:   | trilith-opt --tile-to-simt --pretty | filecheck %s --check-prefixes=CHECK,HOPPER
// RUN: sed 's/TARGET/sm_80/; s/INSTRUCTION/m16n8k16/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize \
// RUN:   | trilith-opt --tile-to-simt --pretty | filecheck %s --check-prefixes=CHECK,AMPERE
// RUN: sed 's/TARGET/sm_75/; s/INSTRUCTION/m16n8k8/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize \
// RUN:   | trilith-opt --tile-to-simt --pretty | filecheck %s --check-prefixes=CHECK,TURING
// RUN: sed 's/TARGET/gfx950/; s/INSTRUCTION/mfma_16x16x32/' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize \
// RUN:   | trilith-opt --tile-to-simt --pretty | filecheck %s --check-prefixes=CHECK,CDNA

module attributes {trilith.target = "TARGET"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?x64xf16>, %n: i32, %floats: memref<?xf32>):
    %zero = arith.constant 0 : i32
    %ring = "tile.ring"() {depth = 2, offset = -1} : () -> !tile.queue<tensor<64x64xf16>>
    %from = "tile.view"(%x, %n, %zero) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 2, 0, 0>}
      : (memref<?x64xf16>, i32, i32) -> !tile.box<tensor<64x64xf16>>
    "tile.produce"(%ring) ({
    ^bb0(%slot: !tile.shared<tensor<64x64xf16>>):
      "tile.copy"(%from, %slot) : (!tile.box<tensor<64x64xf16>>, !tile.shared<tensor<64x64xf16>>) -> ()
    }) : (!tile.queue<tensor<64x64xf16>>) -> ()
    %s = "tile.consume"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> !tile.shared<tensor<64x64xf16>>
    %started = "tile.mma"(%s, %s) {instruction = "INSTRUCTION", column_warps = 1, operandSegmentSizes = array<i32: 1, 1, 0>}
      : (!tile.shared<tensor<64x64xf16>>, !tile.shared<tensor<64x64xf16>>) -> tensor<64x64xf32>
    %product = "tile.wait"(%started) : (tensor<64x64xf32>) -> tensor<64x64xf32>
    "tile.release"(%ring) : (!tile.queue<tensor<64x64xf16>>) -> ()
    %sums = "tile.reduce"(%product) {kind = "sum", axis = 1} : (tensor<64x64xf32>) -> tensor<64x1xf32>
    %to = "tile.view"(%floats, %n) {limited = array<i64>, operandSegmentSizes = array<i32: 1, 1, 0, 0>}
      : (memref<?xf32>, i32) -> !tile.box<tensor<64xf32>>
    "tile.store"(%sums, %to) : (tensor<64x1xf32>, !tile.box<tensor<64xf32>>) -> ()
  }) {sym_name = "row_sums", warps = 4, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  func.func @main(%x: memref<?x64xf16>, %n: index, %sums: memref<?xf32>) {
    "tile.launch"(%n, %x, %n, %sums) {kernel = @row_sums, operandSegmentSizes = array<i32: 1, 3>}
      : (index, memref<?x64xf16>, index, memref<?xf32>) -> ()
    return
  }
}

// A buffer becomes a pointer and its dynamic sizes. Tensor maps come last.
// CHECK:  trilith.stage = "simt"
// CHECK:  simt.kernel @row_sums(%x: !llvm.ptr<1>, %{{\w+}}: i32, %{{\w+}}: i32, %floats: !llvm.ptr<1>, %{{\w+}}: i32
// HOPPER-SAME: %[[MAP:\w+]]: !llvm.ptr)

// HOPPER:         simt.mbarrier_init_fence
// HOPPER:         simt.grid_wait
// HOPPER-NOT:     simt.launch_dependents
// HOPPER:         simt.mbarrier_expect{{.*}} bytes=8192{{\b}}
// HOPPER:         simt.tensor_copy {{.*}}=%[[MAP]],
// HOPPER:         simt.mbarrier_wait
// HOPPER:         simt.warpgroup_fence
// HOPPER-COUNT-4: simt.warpgroup_mma {{.*}} element=f16, transpose_b=true : vector<32xf32>
// HOPPER:         simt.warpgroup_commit
// HOPPER:         simt.warpgroup_wait{{.*}} pending=0{{\b}}

// AMPERE-COUNT-4:  simt.async_copy
// AMPERE:          simt.async_commit
// AMPERE:          simt.async_wait pending=0{{\b}}
// AMPERE:          simt.barrier id=0, threads=128
// AMPERE:          "ldmatrix.x4"
// AMPERE:          "ldmatrix.x4.trans"
// AMPERE-COUNT-32: simt.mma{{.*}} instruction="m16n8k16" : vector<4xf32>

// TURING-COUNT-4:  simt.load{{.*}} : vector<8xf16>
// TURING-COUNT-4:  simt.shared_store
// TURING:          simt.barrier
// TURING-COUNT-64: simt.mma{{.*}} instruction="m16n8k8" : vector<4xf32>

// CDNA-COUNT-2: simt.load_to_shared
// CDNA:         simt.load_wait pending=0{{\b}}
// CDNA:         simt.barrier id=0, threads=256
// CDNA:         "ds_read_b64_tr_b16"
// CDNA-COUNT-8: simt.mma{{.*}} instruction="mfma_16x16x32" : vector<4xf32>

// On every target four lanes share a row, so its sum takes two exchanges.
// CHECK-NOT:     simt.mma
// CHECK-COUNT-2: simt.shuffle_xor
// CHECK-NOT:     simt.shuffle_xor
// CHECK:         simt.{{(buffer_)?}}store
// CHECK:         func.func @main
// HOPPER:        plan.encode_tensor_map{{.*}} box=[64, 64], swizzle=128 :
// CHECK:         plan.launch @row_sums

// Only a kernel that follows itself lets the next grid in at once.
// RUN: sed 's/TARGET/sm_90a/; s/INSTRUCTION/wgmma/; /^    "tile.launch"/{N;p;}' %s \
// RUN:   | trilith-opt --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize --tile-to-simt --pretty \
// RUN:   | filecheck %s --check-prefix=TWICE
// TWICE:      simt.grid_wait
// TWICE-NEXT: simt.launch_dependents
