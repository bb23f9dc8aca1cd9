// RUN: trilith-opt %s --simt-to-llvm --split-input-file | trilith-opt --split-input-file --pretty | filecheck %s

// A kernel becomes a function of a nested module, and the plan stays. Only a buffer that nothing writes, under any
// name, is read without coherence.

// CHECK-LABEL: module attributes {trilith.stage = "llvm", trilith.target = "sm_80"}
// CHECK-NEXT:    module @device
// CHECK-NEXT:      llvm.mlir.global external @copy$shared() {{.*}}addr_space = 3{{.*}} : !llvm.array<0 x i8>
// CHECK-NEXT:      llvm.func @copy({{.*}}nvvm.kernel, nvvm.maxntid = array<i32: 128>, nvvm.minctasm = 2
// CHECK:             "ld.global.nc.b32 {$0}, [$1+16];"
// CHECK:             "ld.global.b32 {$0}, [$1+16];"
// CHECK:             llvm.fadd {{.*}}contract
// CHECK:             "st.global.b32 [$1+16], {$0};"
// CHECK:         func.func @main
// CHECK-NEXT:      plan.launch @copy
module attributes {trilith.stage = "simt", trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0(%input: !llvm.ptr<1>, %alias: !llvm.ptr<1>, %output: !llvm.ptr<1>):
    %true = arith.constant true
    %offset = arith.constant 16 : i64
    %a = "simt.load"(%input, %offset, %true) : (!llvm.ptr<1>, i64, i1) -> vector<1xf32>
    %b = "simt.load"(%alias, %offset, %true) : (!llvm.ptr<1>, i64, i1) -> vector<1xf32>
    %sum = arith.addf %a, %b : vector<1xf32>
    "simt.store"(%sum, %output, %offset, %true) : (vector<1xf32>, !llvm.ptr<1>, i64, i1) -> ()
  }) {sym_name = "copy", threads = 128, shared_bytes = 0, resident = 2} : () -> ()
  func.func @main(%x: memref<8xf32>, %y: memref<?xf32>, %blocks: index) {
    "plan.launch"(%blocks, %x, %y, %y)
      {kernel = @copy, threads = 128, shared_bytes = 0, operandSegmentSizes = array<i32: 1, 3>}
      : (index, memref<8xf32>, memref<?xf32>, memref<?xf32>) -> ()
    return
  }
}

// -----

// A loop carries scalars, and 16-bit elements in pairs. Renaming builds nothing, and a main loop is not unrolled.

// CHECK-LABEL: llvm.func @loop
// CHECK:       ^[[HEADER:bb[0-9]+]](%{{[0-9]+}}: i32, %[[X:[0-9]+]]: f32, %[[Y:[0-9]+]]: f32, %[[H:[0-9]+]]: vector<2xf16>):
// CHECK-NEXT:    llvm.icmp "slt"
// CHECK-NEXT:    llvm.cond_br
// CHECK-NEXT:  ^bb{{[0-9]+}}:
// CHECK-NEXT:    nvvm.barrier
// CHECK-NEXT:    %[[NEXT:[0-9]+]] = llvm.add
// CHECK-NEXT:    llvm.br ^[[HEADER]](%[[NEXT]], %[[Y]], %[[X]], %[[H]] : {{.*}}loop_annotation
module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0(%count: i32):
    %zero = arith.constant 0 : i32
    %one = arith.constant 1 : i32
    %floats = arith.constant dense<[1.0, 2.0]> : vector<2xf32>
    %halves = arith.constant dense<1.0> : vector<2xf16>
    %0:2 = scf.for %i = %zero to %count step %one iter_args(%f = %floats, %h = %halves)
        -> (vector<2xf32>, vector<2xf16>) : i32 {
      %swapped = vector.shuffle %f, %f [1, 0] : vector<2xf32>, vector<2xf32>
      "simt.barrier"() {id = 0, threads = 64} : () -> ()
      scf.yield %swapped, %h : vector<2xf32>, vector<2xf16>
    }
  }) {sym_name = "loop", threads = 64, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

// A tensor map is passed by value. The accumulator is tied through the fence, the product and the wait, and the
// arithmetic that the product hides is held ahead of the wait.

// CHECK-LABEL: llvm.func @hopper
// CHECK-SAME:    llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant
// CHECK:         "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$3+1024],
// CHECK:         "wgmma.fence.sync.aligned;", "=f,=f,=f,=f,0,1,2,3,~{memory}"
// CHECK:         m64n8k16.f32.bf16.bf16 {$0, $1, $2, $3}, $8, $9, 1, 1, 1, 0, 1;", "=f,=f,=f,=f,0,1,2,3,l,l,~{memory}"
// CHECK:         nvvm.wgmma.commit.group.sync.aligned
// CHECK-NEXT:    %[[WEIGHT:[a-z]+]] = nvvm.ex2
// CHECK-NEXT:    %[[BITS:[a-z]+]] = llvm.bitcast %[[WEIGHT]]
// CHECK-NEXT:    "pmevent 0;", "r,~{memory}" %[[BITS]]
// CHECK-NEXT:    "wgmma.wait_group.sync.aligned 0;", "=f,=f,=f,=f,0,1,2,3,~{memory}"
module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr, %row: i32):
    %true = arith.constant true
    %tile = arith.constant 1024 : i32
    %barrier = arith.constant 0 : i32
    %descriptor = arith.constant 64 : i64
    %score = arith.constant 0.5 : f32
    %zeros = arith.constant dense<0.0> : vector<4xf32>
    "simt.tensor_copy"(%tile, %map, %barrier, %row, %row) {operandSegmentSizes = array<i32: 1, 1, 1, 2>}
      : (i32, !llvm.ptr, i32, i32, i32) -> ()
    %fenced = "simt.warpgroup_fence"(%zeros) {operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 1>}
      : (vector<4xf32>) -> vector<4xf32>
    %pending = "simt.warpgroup_mma"(%descriptor, %descriptor, %fenced, %true)
      {element = bf16, transpose_a = false, transpose_b = true} : (i64, i64, vector<4xf32>, i1) -> vector<4xf32>
    "simt.warpgroup_commit"() : () -> ()
    %weight = math.exp2 %score : f32
    %ready = "simt.warpgroup_wait"(%pending)
      {pending = 0, operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 1>}
      : (vector<4xf32>) -> vector<4xf32>
    "simt.shared_store"(%weight, %tile, %true) : (f32, i32, i1) -> ()
  }) {sym_name = "hopper", threads = 128, shared_bytes = 2048, resident = 1} : () -> ()
}

// -----

// Direct loads and ordinary LDS accesses get disjoint scopes, and a barrier waits for the ordinary ones alone.

// CHECK:       llvm.mlir.global internal @cdna$shared() {{.*}} : !llvm.array<4096 x i8>
// CHECK-LABEL: llvm.func amdgpu_kernelcc @cdna
// CHECK-SAME:    ["amdgpu-flat-work-group-size", "256,256"], ["amdgpu-waves-per-eu", "2"]
// CHECK:         rocdl.raw.ptr.buffer.load.lds {{.*}} {alias_scopes = [#[[DIRECT:[a-z_0-9]+]]], noalias_scopes = [#[[ORDINARY:[a-z_0-9]+]]]}
// CHECK-NEXT:    rocdl.s.waitcnt 3954
// CHECK-NEXT:    rocdl.s.waitcnt 49279
// CHECK-NEXT:    rocdl.s.barrier
// CHECK:         llvm.load {{.*}}alias_scopes = [#[[ORDINARY]]]{{.*}}noalias_scopes = [#[[DIRECT]]]
// CHECK:         rocdl.mfma.f32.16x16x32.bf16
module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>, %address: i32):
    %base = arith.constant 0 : i64
    %zeros = arith.constant dense<0.0> : vector<4xf32>
    %thread = "simt.thread_id"() : () -> i32
    "simt.load_to_shared"(%address, %buffer, %base, %thread) : (i32, !llvm.ptr<1>, i64, i32) -> ()
    "simt.load_wait"() {pending = 2} : () -> ()
    "simt.barrier"() {id = 0, threads = 256} : () -> ()
    %a = "simt.shared_load"(%address) : (i32) -> vector<8xbf16>
    %d = "simt.mma"(%a, %a, %zeros) {instruction = "mfma_16x16x32"}
      : (vector<8xbf16>, vector<8xbf16>, vector<4xf32>) -> vector<4xf32>
  }) {sym_name = "cdna", threads = 256, shared_bytes = 4096, resident = 2} : () -> ()
}
