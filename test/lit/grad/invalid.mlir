// RUN: trilith-opt %s --differentiate --split-input-file --verify-diagnostics

func.func @no_backward_op(%x: tensor<1x4x2x32xf16>) -> tensor<1x4x2x32xf16> {
  // expected-error @+1 {{'kda.normalize' op has no backward op, and a gradient must pass through it}}
  %y = "kda.normalize"(%x) : (tensor<1x4x2x32xf16>) -> tensor<1x4x2x32xf16>
  return %y : tensor<1x4x2x32xf16>
}

// -----

func.func @off_the_path(%x: tensor<1x4x2x32xf16>) -> tensor<1x4x2x32xf16> {
  %y = "kda.normalize"(%x) : (tensor<1x4x2x32xf16>) -> tensor<1x4x2x32xf16>
  %z = "grad.detach"(%y) : (tensor<1x4x2x32xf16>) -> tensor<1x4x2x32xf16>
  return %z : tensor<1x4x2x32xf16>
}

// -----

func.func @unequal_terms(%x: tensor<4xf16>, %y: tensor<5xf16>) {
  // expected-error @+1 {{'terms[1]' must have axis-0 size 4 like 'terms[0]', found 5}}
  %z = "grad.sum"(%x, %y) {operandSegmentSizes = array<i32: 2>} : (tensor<4xf16>, tensor<5xf16>) -> tensor<4xf16>
  return
}

// -----

func.func @missing_size() {
  // expected-error @+1 {{needs an index for each of its 1 dynamic axes}}
  %z = "grad.zeros"() {operandSegmentSizes = array<i32: 0>} : () -> tensor<?x4xf16>
  return
}
