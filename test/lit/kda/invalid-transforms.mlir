// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @norm_type(
    %x: tensor<1x8x2x32xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<1x8x2x32xf16>}}
  %0 = "kda.normalize"(%x)
      : (tensor<1x8x2x32xf16>) -> (tensor<1x8x2x32xf32>)
  return
}

// -----

func.func @gate_form(
    %g: tensor<1x8x4x32xf16>) {
  // expected-error @+1 {{gate_form must be one of given, softplus, bounded, found 'tanh'}}
  %0 = "kda.gate"(%g)
      {gate_form = "tanh", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (tensor<1x8x4x32xf16>) -> (tensor<1x8x4x32xf32>)
  return
}

// -----

func.func @given_gate(
    %g: tensor<1x8x4x32xf16>) {
  // expected-error @+1 {{has nothing to do for a given gate}}
  %0 = "kda.gate"(%g)
      {gate_form = "given", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (tensor<1x8x4x32xf16>) -> (tensor<1x8x4x32xf32>)
  return
}

// -----

func.func @softplus_without_rate(
    %g: tensor<1x8x4x32xf16>) {
  // expected-error @+1 {{'a_log': found None, expected each head's log rate, unless lower_bound selects the bounded gate}}
  %0 = "kda.gate"(%g)
      {gate_form = "softplus", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (tensor<1x8x4x32xf16>) -> (tensor<1x8x4x32xf32>)
  return
}

// -----

func.func @bound(
    %g: tensor<1x8x4x32xf16>) {
  // expected-error @+1 {{'lower_bound': found 0.0, expected a negative number}}
  %0 = "kda.gate"(%g)
      {gate_form = "bounded", lower_bound = 0.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (tensor<1x8x4x32xf16>) -> (tensor<1x8x4x32xf32>)
  return
}

// -----

func.func @bias_for_each_head(
    %g: tensor<1x8x4x32xf16>, %dt_bias: tensor<4xf32>) {
  // expected-error @+1 {{'dt_bias': found shape [4], expected [128], with 32 channels for each of 4 heads}}
  %0 = "kda.gate"(%g, %dt_bias)
      {gate_form = "bounded", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 1>}
      : (tensor<1x8x4x32xf16>, tensor<4xf32>) -> (tensor<1x8x4x32xf32>)
  return
}

// -----

func.func @gate_type(
    %g: tensor<1x8x4x32xf16>) {
  // expected-error @+1 {{result 'gates' must be tensor<1x8x4x32xf32>}}
  %0 = "kda.gate"(%g)
      {gate_form = "bounded", lower_bound = -5.0, operandSegmentSizes = array<i32: 1, 0, 0>}
      : (tensor<1x8x4x32xf16>) -> (tensor<1x8x4x32xf16>)
  return
}

// -----

func.func @beta_form(
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{beta_form must be one of given, sigmoid, doubled_sigmoid, found 'tanh'}}
  %0 = "kda.strength"(%beta)
      {beta_form = "tanh"}
      : (tensor<1x8x4xf16>) -> (tensor<1x8x4xf32>)
  return
}

// -----

func.func @given_beta(
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{has nothing to do for a given beta}}
  %0 = "kda.strength"(%beta)
      {beta_form = "given"}
      : (tensor<1x8x4xf16>) -> (tensor<1x8x4xf32>)
  return
}

// -----

func.func @strength_type(
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<1x8x4xf32>}}
  %0 = "kda.strength"(%beta)
      {beta_form = "sigmoid"}
      : (tensor<1x8x4xf16>) -> (tensor<1x8x4xf16>)
  return
}
