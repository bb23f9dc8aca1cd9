// RUN: trilith-opt %s --split-input-file --verify-diagnostics --composite-to-tile

func.func @element(%storage: tensor<?xf32>, %offset: index, %n: index) {
  // expected-error @+1 {{result must be a tensor of f32 like 'storage'}}
  %0 = "kda.strided"(%storage, %offset, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?xf32>, index, index) -> tensor<2xf16>
  return
}

// -----

func.func @number(%storage: tensor<?xf32>, %offset: i32, %n: index) {
  // expected-error @+1 {{'offset' must be of type index, found i32}}
  %0 = "kda.strided"(%storage, %offset, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?xf32>, i32, index) -> tensor<2xf32>
  return
}

// -----

func.func @sizes(%storage: tensor<?xf32>, %offset: index, %n: index) {
  // expected-error @+1 {{needs 1 sizes for tensor<?xf32>, found 0}}
  %0 = "kda.strided"(%storage, %offset, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?xf32>, index, index) -> tensor<?xf32>
  return
}

// -----

func.func @dense_axes_are_static(%storage: tensor<?xf32>, %offset: index, %n: index) {
  // expected-error @+1 {{needs 2 to 3 strides}}
  %0 = "kda.strided"(%storage, %offset, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 1, 1>}
      : (tensor<?xf32>, index, index, index) -> tensor<2x?x4xf32>
  return
}

// -----

func.func @row(%storage: tensor<?x8xf32>, %offset: index, %n: index) {
  // expected-error @+1 {{result must end in the row length 8}}
  %0 = "kda.strided"(%storage, %offset, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?x8xf32>, index, index) -> tensor<2x4xf32>
  return
}

// -----

func.func @returned(%storage: tensor<?xf32>, %offset: index, %n: index) -> tensor<2xf32> {
  // expected-error @+1 {{only kda.recurrent can take}}
  %0 = "kda.strided"(%storage, %offset, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?xf32>, index, index) -> tensor<2xf32>
  return %0 : tensor<2xf32>
}

// -----

!x = tensor<1x2x4x16xf32>
!pool = tensor<9x4x16x16xf32>
func.func @kept(%pages: tensor<?x16xf32>, %x: !x, %beta: tensor<1x2x4xf32>,
    %slots: tensor<1xi32>, %n: index) -> !x {
  // expected-error @+1 {{must mark that argument 'trilith.donated'}}
  %pool = "kda.strided"(%pages, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?x16xf32>, index, index) -> !pool
  %0:2 = "kda.recurrent"(%x, %x, %x, %x, %beta, %pool, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 0>}
      : (!x, !x, !x, !x, tensor<1x2x4xf32>, !pool, tensor<1xi32>) -> (!x, !pool)
  return %0#0 : !x
}

// -----

!x = tensor<1x2x4x16xf32>
!pool = tensor<9x4x16x16xf32>
func.func @vector(%pages: tensor<?xf32> {trilith.donated}, %x: !x, %beta: tensor<1x2x4xf32>,
    %slots: tensor<1xi32>, %n: index) -> !x {
  // expected-error @+1 {{must view a matrix and leave 2 axes dense, to be 'initial_state'}}
  %pool = "kda.strided"(%pages, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?xf32>, index, index) -> !pool
  %0:2 = "kda.recurrent"(%x, %x, %x, %x, %beta, %pool, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 0>}
      : (!x, !x, !x, !x, tensor<1x2x4xf32>, !pool, tensor<1xi32>) -> (!x, !pool)
  return %0#0 : !x
}

// -----

!x = tensor<1x2x4x16xf32>
!pool = tensor<9x4x16x16xf32>
func.func @pool_returned(%pages: tensor<?x16xf32> {trilith.donated}, %x: !x, %beta: tensor<1x2x4xf32>,
    %slots: tensor<1xi32>, %n: index) -> !pool {
  %pool = "kda.strided"(%pages, %n, %n) {operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<?x16xf32>, index, index) -> !pool
  // expected-error @+1 {{has no 'final_state' to give}}
  %0:2 = "kda.recurrent"(%x, %x, %x, %x, %beta, %pool, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 0>}
      : (!x, !x, !x, !x, tensor<1x2x4xf32>, !pool, tensor<1xi32>) -> (!x, !pool)
  return %0#1 : !pool
}
