// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @no_extra_row(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x3x10xf16>) {
  // expected-error @+1 {{'target_logits': found shape [2, 3, 10], expected [2, 4, 10]}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0, 0>}
      : (tensor<2x3xi64>, tensor<2x3x10xf16>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @long_draft(%draft_tokens: tensor<2x128xi64>, %target_tokens: tensor<2x4xi64>) {
  // expected-error @+1 {{'draft_tokens': found draft length 128 in shape [2, 128], expected 0 to 127}}
  %0:4 = "dspark.accept"(%draft_tokens, %target_tokens)
      {operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (tensor<2x128xi64>, tensor<2x4xi64>)
      -> (tensor<2xi32>, tensor<2x4xi64>, tensor<2xi32>, tensor<2xi32>)
  return
}

// -----

func.func @no_seed(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>, %temperature: tensor<2xf32>) {
  // expected-error @+1 {{'seed': found None, expected a tensor, since temperature is given}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits, %temperature)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 1, 0, 0, 0>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>, tensor<2xf32>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @two_seeds(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>, %temperature: tensor<2xf32>,
    %seed: tensor<2xi64>) {
  // expected-error @+1 {{'seed': found shape [2], expected [1]}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits, %temperature, %seed)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 1, 1, 0, 0>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>, tensor<2xf32>, tensor<2xi64>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @no_draft_temperature(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>,
    %draft_logits: tensor<2x3x10xf32>) {
  // expected-error @+1 {{'draft_temperature': found None, expected a tensor, since draft_logits is given}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits, %draft_logits)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 1, 0>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>, tensor<2x3x10xf32>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @greedy_target(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>,
    %draft_logits: tensor<2x3x10xf32>, %draft_temperature: tensor<2xf32>) {
  // expected-error @+1 {{'temperature': found None, expected a tensor, since draft_logits is given}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits, %draft_logits, %draft_temperature)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 1, 1>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>, tensor<2x3x10xf32>, tensor<2xf32>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @columns(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>) {
  // expected-error @+1 {{valid_columns must be 1 or more, found 0}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits)
      {valid_columns = 0, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0, 0>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>)
      -> (tensor<2x4xi64>)
  return
}

// -----

func.func @target_tokens(%draft_tokens: tensor<2x3xi64>, %target_logits: tensor<2x4x10xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<2x4xi64>}}
  %0:1 = "dspark.judge"(%draft_tokens, %target_logits)
      {valid_columns = 10, operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0, 0>}
      : (tensor<2x3xi64>, tensor<2x4x10xf16>)
      -> (tensor<2x3xi64>)
  return
}

// -----

func.func @waste(%draft_tokens: tensor<2x3xi64>, %target_tokens: tensor<2x4xi64>) {
  // expected-error @+1 {{result 'waste' must be tensor<2xi32>}}
  %0:4 = "dspark.accept"(%draft_tokens, %target_tokens)
      {operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (tensor<2x3xi64>, tensor<2x4xi64>)
      -> (tensor<2xi32>, tensor<2x4xi64>, tensor<2xi32>, tensor<2xi64>)
  return
}
