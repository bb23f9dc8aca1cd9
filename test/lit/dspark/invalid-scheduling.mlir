// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @no_embedding(%hidden_states: tensor<2x3x8xf16>, %weight: tensor<1x8xf32>, %tokens: tensor<2x3xi64>) {
  // expected-error @+1 {{'anchor_ids': found None, expected a tensor, since tokens is given}}
  %0:1 = "dspark.confidence"(%hidden_states, %weight, %tokens)
      {operandSegmentSizes = array<i32: 1, 1, 0, 0, 1, 0>}
      : (tensor<2x3x8xf16>, tensor<1x8xf32>, tensor<2x3xi64>)
      -> (tensor<2x3xf32>)
  return
}

// -----

func.func @weight_shape(%hidden_states: tensor<2x3x8xf16>, %weight: tensor<1x9xf32>) {
  // expected-error @+1 {{'weight': found shape [1, 9], expected [1, 8]}}
  %0:1 = "dspark.confidence"(%hidden_states, %weight)
      {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>}
      : (tensor<2x3x8xf16>, tensor<1x9xf32>)
      -> (tensor<2x3xf32>)
  return
}

// -----

func.func @long_head(%hidden_states: tensor<2x33x8xf16>, %weight: tensor<1x8xf32>) {
  // expected-error @+1 {{'hidden_states': found draft length 33 in shape [2, 33, 8], expected 1 to 32}}
  %0:1 = "dspark.confidence"(%hidden_states, %weight)
      {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>}
      : (tensor<2x33x8xf16>, tensor<1x8xf32>)
      -> (tensor<2x3xf32>)
  return
}

// -----

func.func @logits(%hidden_states: tensor<2x3x8xf16>, %weight: tensor<1x8xf32>) {
  // expected-error @+1 {{result 'logits' must be tensor<2x3xf32>}}
  %0:1 = "dspark.confidence"(%hidden_states, %weight)
      {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>}
      : (tensor<2x3x8xf16>, tensor<1x8xf32>)
      -> (tensor<2x3xf16>)
  return
}

// -----

func.func @survival(%hidden_states: tensor<2x3x8xf16>, %weight: tensor<1x8xf32>) {
  // expected-error @+1 {{result 'survival' must be tensor<2x3xf32>}}
  %0:2 = "dspark.confidence_survival"(%hidden_states, %weight)
      {fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<2x3x8xf16>, tensor<1x8xf32>)
      -> (tensor<2x3xf32>, tensor<2x4xf32>)
  return
}

// -----

func.func @few_temperatures(%hidden_states: tensor<2x3x8xf16>, %weight: tensor<1x8xf32>) {
  // expected-error @+1 {{'temperatures': found 1 numbers, expected one for each of 3 positions}}
  %0:2 = "dspark.confidence_survival"(%hidden_states, %weight)
      {fixed_temperatures = array<f64: 1.0>, operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0>}
      : (tensor<2x3x8xf16>, tensor<1x8xf32>)
      -> (tensor<2x3xf32>, tensor<2x3xf32>)
  return
}

// -----

func.func @zero_temperature(%scores: tensor<2x3xf32>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{fixed_temperatures must be finite and positive, found (1.0, 0.0, 1.0)}}
  %0:5 = "dspark.schedule"(%scores, %step_curve)
      {fixed_temperatures = array<f64: 1.0, 0.0, 1.0>, calibrated = false, operandSegmentSizes = array<i32: 1, 0, 1>}
      : (tensor<2x3xf32>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>)
  return
}

// -----

func.func @both_temperatures(%scores: tensor<2x3xf32>, %temperatures: tensor<3xf32>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{takes 'temperatures' or 'fixed_temperatures', not both}}
  %0:5 = "dspark.schedule"(%scores, %temperatures, %step_curve)
      {fixed_temperatures = array<f64: 1.0, 1.0, 1.0>, calibrated = false, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (tensor<2x3xf32>, tensor<3xf32>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>)
  return
}

// -----

func.func @calibrated_twice(%scores: tensor<2x3xf32>, %temperatures: tensor<3xf32>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{takes no temperatures for scores that are calibrated}}
  %0:5 = "dspark.schedule"(%scores, %temperatures, %step_curve)
      {fixed_temperatures = array<f64>, calibrated = true, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (tensor<2x3xf32>, tensor<3xf32>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>)
  return
}

// -----

func.func @rounded_survivals(%scores: tensor<2x3xf16>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{'scores' must hold f32, found f16}}
  %0:5 = "dspark.schedule"(%scores, %step_curve)
      {fixed_temperatures = array<f64>, calibrated = true, operandSegmentSizes = array<i32: 1, 0, 1>}
      : (tensor<2x3xf16>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>)
  return
}

// -----

func.func @long_schedule(%scores: tensor<2x33xf32>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{'scores': found draft length 33 in shape [2, 33], expected 1 to 32}}
  %0:5 = "dspark.schedule"(%scores, %step_curve)
      {fixed_temperatures = array<f64>, calibrated = false, operandSegmentSizes = array<i32: 1, 0, 1>}
      : (tensor<2x33xf32>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>)
  return
}

// -----

func.func @throughput(%scores: tensor<2x3xf32>, %step_curve: tensor<?xf32>) {
  // expected-error @+1 {{result 'expected_throughput' must be tensor<1xf32>}}
  %0:5 = "dspark.schedule"(%scores, %step_curve)
      {fixed_temperatures = array<f64>, calibrated = false, operandSegmentSizes = array<i32: 1, 0, 1>}
      : (tensor<2x3xf32>, tensor<?xf32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<2xf32>)
  return
}

// -----

func.func @two_budgets(%scores: tensor<2x3xf32>, %budget: tensor<2xi32>) {
  // expected-error @+1 {{'budget': found shape [2], expected [1]}}
  %0:4 = "dspark.allocate"(%scores, %budget)
      {fixed_temperatures = array<f64>, calibrated = false, operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (tensor<2x3xf32>, tensor<2xi32>)
      -> (tensor<2xi32>, tensor<2x3xf32>, tensor<1xi32>, tensor<1xf32>)
  return
}
