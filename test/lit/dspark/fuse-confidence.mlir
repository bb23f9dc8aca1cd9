// RUN: trilith-opt %s --dspark-fuse-confidence --pretty | filecheck %s

!states = tensor<?x3x8xf16>
!weight = tensor<1x8xf32>
!block = tensor<?x3xf32>
!lengths = tensor<?xi32>
!count = tensor<1xi32>
!number = tensor<1xf32>

// CHECK-LABEL: func.func @logits_that_are_also_returned
// CHECK-NEXT: %logits_1, %survival = dspark.confidence_survival hidden_states=%h, weight=%w, temperatures=%t
// CHECK-NEXT: %lengths, %survival_1, %selected_count, %expected_tokens, %expected_throughput = dspark.schedule scores=%survival, step_curve=%curve{{.*}} calibrated=true
// CHECK-NEXT: return %logits_1, %lengths, %survival_1 :
func.func @logits_that_are_also_returned(%h: !states, %w: !weight, %t: tensor<3xf32>, %curve: tensor<?xf32>)
    -> (!block, !lengths, !block) {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:5 = "dspark.schedule"(%z, %t, %curve)
      {calibrated = false, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (!block, tensor<3xf32>, tensor<?xf32>) -> (!lengths, !block, !count, !number, !number)
  return %z, %r#0, %r#1 : !block, !lengths, !block
}

// CHECK-LABEL: func.func @fixed_temperatures_move_to_the_head
// CHECK-NEXT: dspark.confidence_survival hidden_states=%h, weight=%w, fixed_temperatures=[2.0, 1.0, 0.5]
// CHECK-NEXT: dspark.allocate scores=%survival, budget=%budget, calibrated=true
func.func @fixed_temperatures_move_to_the_head(%h: !states, %w: !weight, %budget: !count) -> !lengths {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:4 = "dspark.allocate"(%z, %budget)
      {calibrated = false, fixed_temperatures = array<f64: 2.0, 1.0, 0.5>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (!block, !count) -> (!lengths, !block, !count, !number)
  return %r#0 : !lengths
}

// CHECK-LABEL: func.func @scores_that_are_taken_as_survivals
// CHECK-NEXT: dspark.confidence
func.func @scores_that_are_taken_as_survivals(%h: !states, %w: !weight, %budget: !count) -> !lengths {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:4 = "dspark.allocate"(%z, %budget)
      {calibrated = true, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (!block, !count) -> (!lengths, !block, !count, !number)
  return %r#0 : !lengths
}
