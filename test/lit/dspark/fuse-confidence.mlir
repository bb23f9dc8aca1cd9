// RUN: trilith-opt %s --dspark-fuse-confidence | filecheck %s

!states = tensor<?x3x8xf16>
!weight = tensor<1x8xf32>
!block = tensor<?x3xf32>
!lengths = tensor<?xi32>
!count = tensor<1xi32>
!number = tensor<1xf32>

// CHECK-LABEL: func.func @logits_that_are_also_returned
// CHECK-NEXT: %[[HEAD:.*]]:2 = "dspark.confidence_survival"(%arg0, %arg1, %arg2)
// CHECK-NEXT: %[[REST:.*]]:5 = "dspark.schedule"(%[[HEAD]]#1, %arg3) {calibrated = true
// CHECK-NEXT: return %[[HEAD]]#0, %[[REST]]#0, %[[REST]]#1
func.func @logits_that_are_also_returned(%h: !states, %w: !weight, %t: tensor<3xf32>, %curve: tensor<?xf32>)
    -> (!block, !lengths, !block) {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:5 = "dspark.schedule"(%z, %t, %curve)
      {calibrated = false, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (!block, tensor<3xf32>, tensor<?xf32>) -> (!lengths, !block, !count, !number, !number)
  return %z, %r#0, %r#1 : !block, !lengths, !block
}

// CHECK-LABEL: func.func @fixed_temperatures_move_to_the_head
// CHECK-NEXT: "dspark.confidence_survival"(%arg0, %arg1) {fixed_temperatures = array<f64: 2.0
// CHECK-NEXT: "dspark.allocate"({{.*}}#1, %arg2) {calibrated = true, fixed_temperatures = array<f64>
func.func @fixed_temperatures_move_to_the_head(%h: !states, %w: !weight, %budget: !count) -> !lengths {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:4 = "dspark.allocate"(%z, %budget)
      {calibrated = false, fixed_temperatures = array<f64: 2.0, 1.0, 0.5>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (!block, !count) -> (!lengths, !block, !count, !number)
  return %r#0 : !lengths
}

// CHECK-LABEL: func.func @scores_that_are_taken_as_survivals
// CHECK-NEXT: "dspark.confidence"(
func.func @scores_that_are_taken_as_survivals(%h: !states, %w: !weight, %budget: !count) -> !lengths {
  %z = "dspark.confidence"(%h, %w) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0>} : (!states, !weight) -> !block
  %r:4 = "dspark.allocate"(%z, %budget)
      {calibrated = true, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 0, 1, 0>}
      : (!block, !count) -> (!lengths, !block, !count, !number)
  return %r#0 : !lengths
}
