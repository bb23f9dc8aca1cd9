// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @rank(
    %base_logits: tensor<2x1x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'base_logits' must be a tensor of shape [request count, vocabulary size]}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x1x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @id_type(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi16>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'previous_token_ids' must hold i32 or i64, found i16}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi16>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @mixed_element_types(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xbf16>) {
  // expected-error @+1 {{'projection' must hold f16 like 'base_logits', found bf16}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xbf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @dynamic_vocabulary(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<?x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'token_embedding' must have a static input vocabulary size}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<?x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @empty_embedding(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<0x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'token_embedding' must have input vocabulary size 1 or more, found 0}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<0x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @request_counts_differ(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<3xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'previous_token_ids' must have request count 2 like 'base_logits', found 3}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<3xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @ranks_differ(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x8xf16>) {
  // expected-error @+1 {{'projection' must have rank 4 like 'token_embedding', found 8}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x8xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @projection_transposed(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{'projection' must have vocabulary size 10 like 'base_logits', found 4}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = false}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf16>
  return
}

// -----

func.func @result(
    %base_logits: tensor<2x10xf16>, %previous_token_ids: tensor<2xi64>, %token_embedding: tensor<12x4xf16>,
    %projection: tensor<10x4xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<2x10xf16>}}
  %0 = "dspark.markov_logits"(%base_logits, %previous_token_ids, %token_embedding, %projection)
      {vocabulary_major = true}
      : (tensor<2x10xf16>, tensor<2xi64>, tensor<12x4xf16>, tensor<10x4xf16>)
      -> tensor<2x10xf32>
  return
}
