// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @position(%block: tensor<2x3xi64>) {
  // expected-error @+1 {{'position': found 3, expected less than the draft length, 3}}
  %0 = "dspark.slice"(%block) {position = 3} : (tensor<2x3xi64>) -> tensor<2xi64>
  return
}

// -----

func.func @mixed_parts(%a: tensor<2xi64>, %b: tensor<2xi32>) {
  // expected-error @+1 {{'parts[1]' must hold i64 like 'parts', found i32}}
  %0 = "dspark.stack"(%a, %b) {operandSegmentSizes = array<i32: 2>} : (tensor<2xi64>, tensor<2xi32>) -> tensor<2x2xi64>
  return
}

// -----

func.func @gathered_rows(%ids: tensor<2xi64>, %w1: tensor<12x4xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<2x4xf16>}}
  %0 = "dspark.gather"(%ids, %w1) : (tensor<2xi64>, tensor<12x4xf16>) -> tensor<3x4xf16>
  return
}

// -----

func.func @vanilla_head(%row: tensor<2x4xf16>, %hidden: tensor<2x8xf16>, %weight: tensor<4x12xf16>,
    %bias: tensor<4xf16>) {
  // expected-error @+1 {{head must be one of gated, rnn, found 'vanilla'}}
  %0:2 = "dspark.head"(%row, %hidden, %weight, %bias) {head = "vanilla", operandSegmentSizes = array<i32: 1, 1, 0, 1,
      1>} : (tensor<2x4xf16>, tensor<2x8xf16>, tensor<4x12xf16>, tensor<4xf16>) -> (tensor<2x4xf16>, tensor<2x0xf32>)
  return
}

// -----

func.func @gated_state(%row: tensor<2x4xf16>, %hidden: tensor<2x8xf16>, %state: tensor<2x4xf32>,
    %weight: tensor<4x12xf16>, %bias: tensor<4xf16>) {
  // expected-error @+1 {{takes 'state' for an rnn head only}}
  %0:2 = "dspark.head"(%row, %hidden, %state, %weight, %bias) {head = "gated", operandSegmentSizes = array<i32: 1, 1, 1,
      1, 1>} : (tensor<2x4xf16>, tensor<2x8xf16>, tensor<2x4xf32>, tensor<4x12xf16>, tensor<4xf16>) -> (tensor<2x4xf16>,
      tensor<2x0xf32>)
  return
}

// -----

func.func @rounded_product(%row: tensor<2x4xf16>, %w2: tensor<10x4xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<2x10xf32>}}
  %0 = "dspark.project"(%row, %w2) {vocabulary_major = true} : (tensor<2x4xf16>, tensor<10x4xf16>) -> tensor<2x10xf16>
  return
}

// -----

func.func @columns(%base: tensor<2x10xf16>, %product: tensor<2x10xf32>) {
  // expected-error @+1 {{valid_columns must be 1 or more, found 0}}
  %0 = "dspark.add"(%base, %product) {valid_columns = 0} : (tensor<2x10xf16>, tensor<2x10xf32>) -> tensor<2x10xf32>
  return
}

// -----

func.func @no_limit(%logits: tensor<2x10xf32>, %d2t: tensor<10xi64>) {
  // expected-error @+1 {{'d2t and input_vocabulary': found only one, expected both or neither}}
  %0 = "dspark.pick"(%logits, %d2t) {position = 0, input_vocabulary = 0, operandSegmentSizes = array<i32: 1, 0, 0, 1>} :
      (tensor<2x10xf32>, tensor<10xi64>) -> tensor<2xi64>
  return
}

// -----

func.func @noise(%logits: tensor<2x10xf32>) {
  // expected-error @+1 {{position must be 0 or more, found -1}}
  %0 = "dspark.pick"(%logits) {position = -1, input_vocabulary = 0, operandSegmentSizes = array<i32: 1, 0, 0, 0>} :
      (tensor<2x10xf32>) -> tensor<2xi64>
  return
}

// -----

func.func @float_tokens(%logits: tensor<2x10xf32>) {
  // expected-error @+1 {{result 'result' must be tensor<2xi32> or tensor<2xi64>}}
  %0 = "dspark.pick"(%logits) {position = 0, input_vocabulary = 0, operandSegmentSizes = array<i32: 1, 0, 0, 0>} :
      (tensor<2x10xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @no_anchors(%base: tensor<2x3x10xf16>, %w1: tensor<2x4xf16>, %w2: tensor<10x4xf16>) {
  // expected-error @+1 {{'operandSegmentSizes' must share 3 operands among its 15 fields}}
  %0:3 = "dspark.draft"(%base, %w1, %w2) {head = "vanilla", valid_columns = 10, vocabulary_major = true,
      operandSegmentSizes = array<i32: 1, 0, 1, 1, 0, 0, 0, 0, 0, 0>} : (tensor<2x3x10xf16>, tensor<2x4xf16>,
      tensor<10x4xf16>) -> (tensor<2x3xi64>, tensor<2x3x10xf32>, tensor<2x3x4xf16>)
  return
}

// -----

func.func @past_the_block(%base: tensor<2x3x10xf16>, %anchors: tensor<2xi64>, %w1: tensor<12x4xf16>,
    %w2: tensor<10x4xf16>) {
  // expected-error @+1 {{cannot take 2 of 3 rows from row 2 on}}
  %0:3 = "dspark.fused_steps"(%base, %anchors, %w1, %w2) {head = "vanilla", valid_columns = 10, vocabulary_major = true,
      length = 2, first_row = 2, first_position = 0, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>} :
      (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>) -> (tensor<2x2xi64>, tensor<2x2x10xf32>,
      tensor<2x2x4xf16>)
  return
}

// -----

func.func @two_steps_of_one_latent(%base: tensor<2x3x10xf16>, %w1: tensor<2x4xf16>, %w2: tensor<10x4xf16>) {
  // expected-error @+1 {{needs 'anchor_ids' for several steps, a head or 'd2t'}}
  %0:3 = "dspark.fused_steps"(%base, %w1, %w2) {head = "vanilla", valid_columns = 10, vocabulary_major = true, length =
      2, first_row = 0, first_position = 0, operandSegmentSizes = array<i32: 1, 0, 1, 1, 0, 0, 0, 0, 0, 0>} :
      (tensor<2x3x10xf16>, tensor<2x4xf16>, tensor<10x4xf16>) -> (tensor<2x2xi64>, tensor<2x2x10xf32>,
      tensor<2x2x4xf16>)
  return
}

// -----

func.func @head_on_a_part(%base: tensor<2x3x10xf16>, %anchors: tensor<2xi64>, %w1: tensor<12x4xf16>,
    %w2: tensor<10x4xf16>, %hidden: tensor<2x3x8xf16>, %weight: tensor<4x12xf16>, %bias: tensor<4xf16>) {
  // expected-error @+1 {{must take the whole block with a gated or rnn head}}
  %0:3 = "dspark.fused_steps"(%base, %anchors, %w1, %w2, %hidden, %weight, %bias) {head = "gated", valid_columns = 10,
      vocabulary_major = true, length = 2, first_row = 0, first_position = 0, operandSegmentSizes = array<i32: 1, 1, 1,
      1, 0, 0, 0, 1, 1, 1>} : (tensor<2x3x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>, tensor<2x3x8xf16>,
      tensor<4x12xf16>, tensor<4xf16>) -> (tensor<2x2xi64>, tensor<2x2x10xf32>, tensor<2x2x4xf16>)
  return
}
