// RUN: trilith-opt --split-input-file --tile-infer-layouts --tile-pipeline --tile-allocate --tile-synchronize --tile-to-simt %s --pretty | filecheck %s

// An allocation has its operand's size, and an assertion joins two sizes. The last buffer's is its own.
// CHECK:      simt.kernel @{{\w+}}(%{{\w+}}: !llvm.ptr<1>, %{{\w+}}: i32, %{{\w+}}: !llvm.ptr<1>, %{{\w+}}: !llvm.ptr<1>, %{{\w+}}: !llvm.ptr<1>, %{{\w+}}: i32)
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?xf32>, %n: i32, %made: memref<?xf32>, %equal: memref<?xf32>, %other: memref<?xf32>):
  }) {sym_name = "once", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  func.func @main(%x: memref<?xf32>, %equal: memref<?xf32>, %other: memref<?xf32>) {
    %zero = arith.constant 0 : index
    %n = memref.dim %x, %zero : memref<?xf32>
    %m = memref.dim %equal, %zero : memref<?xf32>
    %k = memref.dim %other, %zero : memref<?xf32>
    %made = memref.alloc(%n) : memref<?xf32>
    %same = arith.cmpi eq, %m, %n : index
    cf.assert %same, "must agree"
    %fewer = arith.cmpi sle, %k, %n : index
    cf.assert %fewer, "must be no longer"
    "tile.launch"(%n, %x, %n, %made, %equal, %other) {kernel = @once, operandSegmentSizes = array<i32: 1, 5>}
      : (index, memref<?xf32>, index, memref<?xf32>, memref<?xf32>, memref<?xf32>) -> ()
    return
  }
}

// -----

// Sizes that differ in any launch stay apart.
// CHECK:      simt.kernel @{{\w+}}(%{{\w+}}: !llvm.ptr<1>, %{{\w+}}: i32, %{{\w+}}: !llvm.ptr<1>, %{{\w+}}: i32)
module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0(%x: memref<?xf32>, %y: memref<?xf32>):
  }) {sym_name = "twice", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()

  func.func @main(%x: memref<?xf32>, %y: memref<?xf32>) {
    %one = arith.constant 1 : index
    "tile.launch"(%one, %x, %x) {kernel = @twice, operandSegmentSizes = array<i32: 1, 2>}
      : (index, memref<?xf32>, memref<?xf32>) -> ()
    "tile.launch"(%one, %x, %y) {kernel = @twice, operandSegmentSizes = array<i32: 1, 2>}
      : (index, memref<?xf32>, memref<?xf32>) -> ()
    return
  }
}
