// RUN: trilith-opt %s --dspark-decompose --pretty | filecheck %s
// RUN: trilith-opt %s --dspark-decompose --dspark-fuse-draft --pretty | filecheck %s --check-prefix=FUSED

!base = tensor<?x2x10xf16>
!table = tensor<12x4xf16>
!projection = tensor<10x4xf16>
!tokens = tensor<?x2xi64>
!logits = tensor<?x2x10xf32>
!rows = tensor<?x2x4xf16>

// CHECK-LABEL: func.func @greedy
// CHECK-NEXT: %gather = dspark.gather token_ids=%anchors, token_embedding=%w1
// CHECK-NEXT: %project = dspark.project latent=%gather, projection=%w2, vocabulary_major=true
// CHECK-NEXT: %slice = dspark.slice block=%base, position=0
// CHECK-NEXT: %add = dspark.add base_logits=%slice, correction=%project, valid_columns=9
// CHECK-NEXT: %pick = dspark.pick logits=%add, position=0
// CHECK-NEXT: dspark.gather token_ids=%pick, token_embedding=%w1
// CHECK: dspark.slice block=%base, position=1
// CHECK: %pick_4 = dspark.pick{{.*}} position=1
// CHECK-NEXT: %stack = dspark.stack parts=[%pick, %pick_4]
// CHECK-NEXT: return %stack :

// FUSED-LABEL: func.func @greedy
// FUSED-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%base, anchor_ids=%anchors, token_embedding=%w1, projection=%w2{{.*}} length=2
// FUSED-NEXT: return %tokens :
func.func @greedy(%base: !base, %anchors: tensor<?xi64>, %w1: !table, %w2: !projection) -> !tokens {
  %0:3 = "dspark.draft"(%base, %anchors, %w1, %w2) {head = "vanilla", valid_columns = 9, vocabulary_major = true,
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!base, tensor<?xi64>, !table, !projection) -> (!tokens, !logits, !rows)
  return %0#0 : !tokens
}

// The anchors state a request count that the logits leave open, and nothing uses the last pick.
// CHECK-LABEL: func.func @rnn
// CHECK: %latent, %next_state = dspark.head embedding=%gather, hidden_states=%slice, head_weight=%weight, head_bias=%bias, head="rnn"
// CHECK-NEXT: dspark.project latent=%latent, projection=%w2, vocabulary_major=true
// CHECK: dspark.head embedding=%gather_1, hidden_states=%slice_2, state=%next_state, head_weight=%weight, head_bias=%bias, head="rnn"

// FUSED-LABEL: func.func @rnn
// FUSED-NEXT: %tokens, %logits, %embeddings = dspark.fused_steps base_logits=%base, anchor_ids=%anchors, token_embedding=%w1, projection=%w2, hidden_states=%hidden, head_weight=%weight, head_bias=%bias, vocabulary_major=true, valid_columns=10, head="rnn"
// FUSED-NEXT: return %logits, %embeddings :
func.func @rnn(%base: !base, %anchors: tensor<3xi64>, %w1: !table, %w2: !projection, %hidden: tensor<?x2x8xf16>,
    %weight: tensor<12x16xf16>, %bias: tensor<12xf16>) -> (!logits, !rows) {
  %0:3 = "dspark.draft"(%base, %anchors, %w1, %w2, %hidden, %weight, %bias) {head = "rnn", valid_columns = 10,
      vocabulary_major = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 1, 1, 1>}
      : (!base, tensor<3xi64>, !table, !projection, tensor<?x2x8xf16>, tensor<12x16xf16>, tensor<12xf16>)
      -> (!tokens, !logits, !rows)
  return %0#1, %0#2 : !logits, !rows
}

// The logits state a request count that the anchors leave open.
// FUSED-LABEL: func.func @open_anchors
// FUSED: dspark.fused_steps {{.*}} length=2{{.*}} : tensor<2x2xi32>, tensor<2x2x10xf32>, tensor<2x2x4xf16>
func.func @open_anchors(%base: tensor<2x2x10xf16>, %anchors: tensor<?xi32>, %w1: tensor<12x4xf16>, %w2: tensor<4x10xf16>)
    -> tensor<2x2xi32> {
  %0:3 = "dspark.draft"(%base, %anchors, %w1, %w2) {valid_columns = 10,
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>} : (tensor<2x2x10xf16>, tensor<?xi32>,
      tensor<12x4xf16>, tensor<4x10xf16>) -> (tensor<2x2xi32>, tensor<2x2x10xf32>, tensor<2x2x4xf16>)
  return %0#0 : tensor<2x2xi32>
}

// CHECK-LABEL: func.func @filtered
// CHECK: %truncate = dspark.truncate logits=%add, temperature=%t, top_p=%p, filter_order="joint"
// CHECK-NEXT: dspark.pick logits=%truncate, temperature=%t, seeds=%seeds
// CHECK: dspark.stack parts=[%truncate,

// FUSED-LABEL: func.func @filtered
// FUSED-NEXT: dspark.fused_steps {{.*}} seeds=%seeds, top_p=%p{{.*}} filter_order="joint"{{.*}} length=2
// FUSED-NEXT: return %tokens, %logits :
func.func @filtered(%base: !base, %anchors: tensor<?xi64>, %w1: !table, %w2: !projection, %t: tensor<?xf32>,
    %seeds: tensor<?xi64>, %p: tensor<?xf32>) -> (!tokens, !logits) {
  %0:3 = "dspark.draft"(%base, %anchors, %w1, %w2, %t, %seeds, %p) {valid_columns = 10, vocabulary_major = true,
      filter_order = "joint", operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 1, 0>}
      : (!base, tensor<?xi64>, !table, !projection, tensor<?xf32>, tensor<?xi64>, tensor<?xf32>)
      -> (!tokens, !logits, !rows)
  return %0#0, %0#1 : !tokens, !logits
}
