// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @no_seed(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>, %temperature: tensor<2xf32>) {
  // expected-error @+1 {{'seed': found None, expected a tensor, since temperature is given}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection, %temperature)
      {head = "vanilla", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0,
       0, 0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>, tensor<2xf32>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @two_seeds(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>, %temperature: tensor<2xf32>, %seed: tensor<2xi64>) {
  // expected-error @+1 {{'seed': found shape [2], expected [1]}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection, %temperature, %seed)
      {head = "vanilla", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1,
       0, 0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>, tensor<2xf32>, tensor<2xi64>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @columns(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'valid_columns': found 11, expected at most the 10 columns of base_logits}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection)
      {head = "vanilla", valid_columns = 11, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0,
       0, 0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @unknown_head(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>,
    %token_embedding: tensor<12x4xf16>, %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{head must be one of vanilla, gated, rnn, found 'lstm'}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection)
      {head = "lstm", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0,
       0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @no_bias(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>, %hidden_states: tensor<2x3x8xf16>, %head_weight: tensor<4x12xf16>) {
  // expected-error @+1 {{'head_bias': found None, expected a tensor, since hidden_states is given}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection, %hidden_states, %head_weight)
      {head = "vanilla", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0,
       0, 1, 1, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>, tensor<2x3x8xf16>, tensor<4x12xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @no_weight(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{takes 'head_weight' for a gated or rnn head only}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection)
      {head = "gated", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0,
       0, 0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @weight_shape(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>,
    %token_embedding: tensor<12x4xf16>, %projection: tensor<10x4xf16>, %hidden_states: tensor<2x3x8xf16>,
    %head_weight: tensor<4x12xf16>, %head_bias: tensor<4xf16>) {
  // expected-error @+1 {{'head_weight': found shape [4, 12], expected [12, 16] for the rnn head}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection, %hidden_states, %head_weight,
      %head_bias)
      {head = "rnn", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0,
       1, 1, 1>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>, tensor<2x3x8xf16>, tensor<4x12xf16>,
         tensor<4xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @rounded_logits(%base_logits: tensor<2x3x10xf16>, %anchor_ids: tensor<2xi64>,
    %token_embedding: tensor<12x4xf16>, %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{result 'logits' must be tensor<2x3x10xf32>}}
  %0:3 = "dspark.draft"(%base_logits, %anchor_ids, %token_embedding, %projection)
      {head = "vanilla", valid_columns = 10, vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0,
       0, 0, 0, 0>}
      : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> (tensor<2x3xi64>, tensor<2x3x10xf16>, tensor<2x3x4xf16>)
  return
}
