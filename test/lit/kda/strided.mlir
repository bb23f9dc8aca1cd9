// RUN: trilith-opt %s --composite-to-tile --canonicalize --pretty \
// RUN:   | grep -E "func.func|memref.alloc|tile.launch" | filecheck %s

// The output is the only buffer, and the recurrence the only kernel.
// CHECK:      func.func @in_place
// CHECK-NEXT:   memref.alloc() : memref<1x2x4x16xf32>
// CHECK-NEXT:   tile.launch @kda_recurrent
// CHECK-NOT:    tile.launch
!x = tensor<1x2x4x16xf32>
!pool = tensor<?x4x16x16xf32>
func.func @in_place(%mixed: tensor<?xf32>, %pages: tensor<?x16xf32> {trilith.donated}, %beta: tensor<1x2x4xf32>,
                    %slots: tensor<1xi32>) -> !x {
  %n = arith.constant 80 : index
  %x = "kda.strided"(%mixed, %n, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 2>}
      : (tensor<?xf32>, index, index, index) -> !x
  %pool = "kda.strided"(%pages, %n, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
      : (tensor<?x16xf32>, index, index, index) -> !pool
  %0:2 = "kda.recurrent"(%x, %x, %x, %x, %beta, %pool, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 0>}
      : (!x, !x, !x, !x, tensor<1x2x4xf32>, !pool, tensor<1xi32>) -> (!x, !pool)
  return %0#0 : !x
}
