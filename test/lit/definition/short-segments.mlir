// RUN: trilith-opt %s | filecheck %s

// IR that was printed before its op gained an optional operand stays valid.

// CHECK: "dspark.pick"(%{{.*}}operandSegmentSizes = array<i32: 1, 0, 0, 0
func.func @optional_operands_at_the_end(%logits: tensor<2x8xf32>) -> tensor<2xi64> {
  %0 = "dspark.pick"(%logits) {position = 0, operandSegmentSizes = array<i32: 1, 0>}
      : (tensor<2x8xf32>) -> tensor<2xi64>
  return %0 : tensor<2xi64>
}
