// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @first_column(%base: tensor<2x3x12xf16>, %latent: tensor<2x4xf16>, %w2: tensor<4x12xf16>,
    %position: index, %first: i32) {
  // expected-error @+1 {{'first_column' must be of type index, found i32}}
  %0:2 = "dspark.nominate"(%base, %latent, %w2, %position, %first)
      {valid_columns = 24, vocabulary_major = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<2x3x12xf16>, tensor<2x4xf16>, tensor<4x12xf16>, index, i32)
      -> (tensor<2xi64>, tensor<2x12xf32>)
  return
}

// -----

func.func @no_columns(%base: tensor<2x3x12xf16>, %latent: tensor<2x4xf16>, %w2: tensor<4x12xf16>,
    %position: index, %first: index) {
  // expected-error @+1 {{valid_columns must be 1 or more, found 0}}
  %0:2 = "dspark.nominate"(%base, %latent, %w2, %position, %first)
      {valid_columns = 0, vocabulary_major = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<2x3x12xf16>, tensor<2x4xf16>, tensor<4x12xf16>, index, index)
      -> (tensor<2xi64>, tensor<2x12xf32>)
  return
}

// -----

func.func @narrow_keys(%base: tensor<2x3x12xf16>, %latent: tensor<2x4xf16>, %w2: tensor<4x12xf16>,
    %position: index, %first: index) {
  // expected-error @+1 {{result 'keys' must be tensor<2xi64>}}
  %0:2 = "dspark.nominate"(%base, %latent, %w2, %position, %first)
      {valid_columns = 24, vocabulary_major = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 1, 1>}
      : (tensor<2x3x12xf16>, tensor<2x4xf16>, tensor<4x12xf16>, index, index)
      -> (tensor<2xi32>, tensor<2x12xf32>)
  return
}

// -----

func.func @no_seed(%base: tensor<2x3x12xf16>, %latent: tensor<2x4xf16>, %w2: tensor<4x12xf16>,
    %position: index, %first: index, %temperature: tensor<2xf32>) {
  // expected-error @+1 {{'seed': found None, expected a tensor, since temperature is given}}
  %0:2 = "dspark.nominate"(%base, %latent, %w2, %temperature, %position, %first)
      {valid_columns = 24, vocabulary_major = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 1>}
      : (tensor<2x3x12xf16>, tensor<2x4xf16>, tensor<4x12xf16>, tensor<2xf32>, index, index)
      -> (tensor<2xi64>, tensor<2x12xf32>)
  return
}
