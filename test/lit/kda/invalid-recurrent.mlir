// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @slots_without_pool(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %slots: tensor<1xi32>) {
  // expected-error @+1 {{needs a pool as 'initial_state' for 'slots'}}
  %0:2 = "kda.recurrent"(%q, %k, %v, %g, %beta, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<1xi32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @accepted_without_drafts(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %initial_state: tensor<?x4x32x16xf32>, %slots: tensor<1xi32>,
    %accepted: tensor<1xi32>) {
  // expected-error @+1 {{takes 'accepted' only with a matrix of 'slots'}}
  %0:2 = "kda.recurrent"(%q, %k, %v, %g, %beta, %initial_state, %slots, %accepted)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 1>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<?x4x32x16xf32>, tensor<1xi32>, tensor<1xi32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @only_a_pool_is_narrow(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %initial_state: tensor<?x4x32x16xf16>) {
  // expected-error @+1 {{'initial_state' must hold f32, found f16}}
  %0:2 = "kda.recurrent"(%q, %k, %v, %g, %beta, %initial_state)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<?x4x32x16xf16>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @output_type(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{result 'output' must be tensor<1x8x4x16xf16>}}
  %0:2 = "kda.recurrent"(%q, %k, %v, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x32xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @pool_type(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %initial_state: tensor<9x4x32x16xf16>, %slots: tensor<1x3xi32>) {
  // expected-error @+1 {{result 'final_state' must be tensor<9x4x32x16xf16>}}
  %0:2 = "kda.recurrent"(%q, %k, %v, %g, %beta, %initial_state, %slots)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given",
       state_v_first = false, null_slot = -1, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<9x4x32x16xf16>, tensor<1x3xi32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}
