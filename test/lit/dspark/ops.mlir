// RUN: trilith-opt %s | trilith-opt --pretty | filecheck %s

// CHECK-LABEL: func.func @checkpoint_layout
// CHECK: dspark.markov_logits base_logits=%base, previous_token_ids=%ids, token_embedding=%w1, projection=%w2, vocabulary_major=true
func.func @checkpoint_layout(
    %base: tensor<?x32000xbf16>, %ids: tensor<?xi64>, %w1: tensor<151936x256xbf16>, %w2: tensor<32000x256xbf16>)
    -> tensor<?x32000xbf16> {
  %0 = "dspark.markov_logits"(%base, %ids, %w1, %w2) {vocabulary_major = true}
      : (tensor<?x32000xbf16>, tensor<?xi64>, tensor<151936x256xbf16>, tensor<32000x256xbf16>) -> tensor<?x32000xbf16>
  return %0 : tensor<?x32000xbf16>
}

// CHECK-LABEL: func.func @no_head
// CHECK: dspark.markov_logits base_logits=%base, previous_token_ids=%ids, token_embedding=%w1, projection=%w2
func.func @no_head(%base: tensor<2x7xf32>, %ids: tensor<?xi32>, %w1: tensor<7x0xf32>, %w2: tensor<0x7xf32>)
    -> tensor<2x7xf32> {
  %0 = "dspark.markov_logits"(%base, %ids, %w1, %w2) {vocabulary_major = false}
      : (tensor<2x7xf32>, tensor<?xi32>, tensor<7x0xf32>, tensor<0x7xf32>) -> tensor<2x7xf32>
  return %0 : tensor<2x7xf32>
}
