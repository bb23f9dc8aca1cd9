// RUN: trilith-opt %s --composite-to-tile --split-input-file --verify-diagnostics

func.func @not_a_tensor(%n: index) {
  // expected-error @+1 {{'user.call' op takes and gives tensors, found index}}
  "user.call"(%n) {source = "",
      operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 0>} : (index) -> ()
  return
}

// -----

func.func @no_such_operand(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs ascending positions in 'updated', and a result for each, found [1]}}
  %y = "user.call"(%x) {source = "", updated = array<i64: 1>,
      operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 1>} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @another_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{result 'outputs' must be tensor<4xf32>, found tensor<8xf32>}}
  %y = "user.call"(%x) {source = "", updated = array<i64: 0>,
      operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 1>} : (tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @no_function(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs a 'source' of the tile stage, whose function has its operands, updates and results}}
  "user.call"(%x) {source = "module {}",
      operandSegmentSizes = array<i32: 1>, resultSegmentSizes = array<i32: 0>} : (tensor<4xf32>) -> ()
  return
}
