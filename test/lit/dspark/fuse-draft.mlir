// RUN: trilith-opt %s --dspark-fuse-draft --pretty | filecheck %s

!block = tensor<?x3x10xf16>
!base = tensor<?x10xf16>
!logits = tensor<?x10xf32>
!table = tensor<12x4xf16>
!projection = tensor<10x4xf16>
!latent = tensor<?x4xf16>
!ids = tensor<?xi64>
!temperature = tensor<?xf32>
!seed = tensor<1xi64>

// CHECK-LABEL: func.func @part_of_a_block
// CHECK-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2, temperature=%t, seed=%seed{{.*}} length=2, first_row=1, first_position=5
// CHECK-NEXT: %slice = dspark.slice block=%logits, position=1
// CHECK-NEXT: return %tokens, %slice :
func.func @part_of_a_block(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection,
    %t: !temperature, %seed: !seed)
    -> (tensor<?x2xi64>, !logits) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 1} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0, %t, %seed) {position = 5, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  %row1 = "dspark.gather"(%token0, %w1) : (!ids, !table) -> !latent
  %product1 = "dspark.project"(%row1, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base1 = "dspark.slice"(%block) {position = 2} : (!block) -> !base
  %sum1 = "dspark.add"(%base1, %product1) {valid_columns = 10} : (!base, !logits) -> !logits
  %token1 = "dspark.pick"(%sum1, %t, %seed) {position = 6, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  %tokens = "dspark.stack"(%token0, %token1) {operandSegmentSizes = array<i32: 2>} : (!ids, !ids) -> tensor<?x2xi64>
  return %tokens, %sum1 : tensor<?x2xi64>, !logits
}

// CHECK-LABEL: func.func @noise_that_repeats
// CHECK-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2, temperature=%t, seed=%seed{{.*}} length=1
// CHECK-NEXT: %slice = dspark.slice block=%tokens, position=0
// CHECK-NEXT: dspark.fused_steps base_logits=%block, anchor_ids=%slice, token_embedding=%w1, projection=%w2, temperature=%t, seed=%seed{{.*}} length=1
func.func @noise_that_repeats(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection,
    %t: !temperature, %seed: !seed)
    -> (!ids) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0, %t, %seed) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  %row1 = "dspark.gather"(%token0, %w1) : (!ids, !table) -> !latent
  %product1 = "dspark.project"(%row1, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base1 = "dspark.slice"(%block) {position = 1} : (!block) -> !base
  %sum1 = "dspark.add"(%base1, %product1) {valid_columns = 10} : (!base, !logits) -> !logits
  %token1 = "dspark.pick"(%sum1, %t, %seed) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  return %token1 : !ids
}

// CHECK-LABEL: func.func @a_row_is_skipped
// CHECK-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2{{.*}} length=1
// CHECK-NEXT: %slice = dspark.slice block=%tokens, position=0
// CHECK-NEXT: dspark.fused_steps base_logits=%block, anchor_ids=%slice, token_embedding=%w1, projection=%w2{{.*}} length=1
func.func @a_row_is_skipped(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection)
    -> (!ids) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  %row1 = "dspark.gather"(%token0, %w1) : (!ids, !table) -> !latent
  %product1 = "dspark.project"(%row1, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base1 = "dspark.slice"(%block) {position = 2} : (!block) -> !base
  %sum1 = "dspark.add"(%base1, %product1) {valid_columns = 10} : (!base, !logits) -> !logits
  %token1 = "dspark.pick"(%sum1) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  return %token1 : !ids
}

// CHECK-LABEL: func.func @another_table
// CHECK-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2{{.*}} length=1
// CHECK-NEXT: %slice = dspark.slice block=%tokens, position=0
// CHECK-NEXT: dspark.fused_steps base_logits=%block, anchor_ids=%slice, token_embedding=%other, projection=%w2{{.*}} length=1
func.func @another_table(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection, %other: !table)
    -> (!ids) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  %row1 = "dspark.gather"(%token0, %other) : (!ids, !table) -> !latent
  %product1 = "dspark.project"(%row1, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base1 = "dspark.slice"(%block) {position = 1} : (!block) -> !base
  %sum1 = "dspark.add"(%base1, %product1) {valid_columns = 10} : (!base, !logits) -> !logits
  %token1 = "dspark.pick"(%sum1) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  return %token1 : !ids
}

// CHECK-LABEL: func.func @a_given_latent_and_no_block
// CHECK-NEXT: %stack = dspark.stack parts=[%base]
// CHECK-NEXT: dspark.fused_steps base_logits=%stack, token_embedding=%latent, projection=%w2
func.func @a_given_latent_and_no_block(%base: !base, %latent: !latent, %w2: !projection)
    -> (!ids) {
  %product0 = "dspark.project"(%latent, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %sum0 = "dspark.add"(%base, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  return %token0 : !ids
}

// CHECK-LABEL: func.func @two_picks_of_the_same_logits
// CHECK-NEXT: dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2
// CHECK-NEXT: dspark.slice block=%tokens
// CHECK-NEXT: dspark.fused_steps base_logits=%block, anchor_ids=%anchors, token_embedding=%w1, projection=%w2, temperature=%t, seed=%seed
// CHECK-NEXT: dspark.slice block=%tokens_1
// CHECK-NEXT: return
func.func @two_picks_of_the_same_logits(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection,
    %t: !temperature, %seed: !seed)
    -> (!ids, !ids) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %token0 = "dspark.pick"(%sum0) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  %token1 = "dspark.pick"(%sum0, %t, %seed) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  return %token0, %token1 : !ids, !ids
}

// CHECK-LABEL: func.func @a_temperature_from_the_logits
// CHECK-NEXT: dspark.gather
// CHECK-NEXT: dspark.project
// CHECK-NEXT: dspark.slice
// CHECK-NEXT: dspark.add
// CHECK-NEXT: tensor.extract_slice
// CHECK-NEXT: dspark.pick
func.func @a_temperature_from_the_logits(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection,
    %seed: !seed, %count: index)
    -> (!ids) {
  %row0 = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %product0 = "dspark.project"(%row0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base0 = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum0 = "dspark.add"(%base0, %product0) {valid_columns = 10} : (!base, !logits) -> !logits
  %t = tensor.extract_slice %sum0[0, 0] [%count, 1] [1, 1] : !logits to !temperature
  %token0 = "dspark.pick"(%sum0, %t, %seed) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 1, 1, 0>} : (!logits, !temperature, !seed) -> !ids
  return %token0 : !ids
}

// CHECK-LABEL: func.func @a_head_that_starts_from_a_state
// CHECK-NEXT: dspark.gather
// CHECK-NEXT: %latent_1, %next_state = dspark.head
// CHECK-NEXT: dspark.fused_steps base_logits=%block, token_embedding=%latent_1, projection=%w2
func.func @a_head_that_starts_from_a_state(%block: !block, %anchors: !ids, %w1: !table, %w2: !projection,
    %hidden: !latent, %state: tensor<?x4xf32>, %weight: tensor<12x12xf16>, %bias: tensor<12xf16>) -> !ids {
  %row = "dspark.gather"(%anchors, %w1) : (!ids, !table) -> !latent
  %head:2 = "dspark.head"(%row, %hidden, %state, %weight, %bias)
      {head = "rnn", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1>}
      : (!latent, !latent, tensor<?x4xf32>, tensor<12x12xf16>, tensor<12xf16>) -> (!latent, tensor<?x4xf32>)
  %product = "dspark.project"(%head#0, %w2) {vocabulary_major = true} : (!latent, !projection) -> !logits
  %base = "dspark.slice"(%block) {position = 0} : (!block) -> !base
  %sum = "dspark.add"(%base, %product) {valid_columns = 10} : (!base, !logits) -> !logits
  %token = "dspark.pick"(%sum) {position = 0, input_vocabulary = 0,
      operandSegmentSizes = array<i32: 1, 0, 0, 0>} : (!logits) -> !ids
  return %token : !ids
}
