// RUN: trilith-opt %s --split-input-file --verify-diagnostics

func.func @heads(
    %q: tensor<1x8x3x32xf16>, %k: tensor<1x8x3x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{'v': found 4 heads, expected a multiple of the 3 heads of q}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x3x32xf16>, tensor<1x8x3x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @key_width(
    %q: tensor<1x8x4x512xf16>, %k: tensor<1x8x4x512xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x512xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{'q': found key width 512, expected at most 256}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x4x512xf16>, tensor<1x8x4x512xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x512xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @scale(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{scale must be finite, found inf}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta)
      {scale = 0x7FF0000000000000 : f64, normalize = false, gate_form = "given", lower_bound = 0.0,
       beta_form = "given", safe_gate = false, split = false, state_v_first = false,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @rate_for_a_given_gate(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %a_log: tensor<4xf32>) {
  // expected-error @+1 {{takes neither 'a_log' nor 'dt_bias' for a given gate}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta, %a_log)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<4xf32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @packed_batch(
    %q: tensor<?x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %cu_seqlens: tensor<3xi32>) {
  // expected-error @+1 {{'q': found batch ?, expected 1, since cu_seqlens packs the sequences}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta, %cu_seqlens)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 1>}
      : (tensor<?x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<3xi32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @state_layout(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>, %initial_state: tensor<?x4x32x16xf32>) {
  // expected-error @+1 {{'initial_state': found shape [?, 4, 32, 16], expected [sequences, heads, V, K], which is [?, 4, 16, 32]}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta, %initial_state)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 1, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>,
        tensor<?x4x32x16xf32>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @output_type(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{result 'output' must be tensor<1x8x4x16xf16>}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x32xf16>, tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @state_type(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %v: tensor<1x8x4x16xf16>, %g: tensor<1x8x4x32xf16>,
    %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{result 'final_state' must be tensor<?x4x32x16xf32>}}
  %0:2 = "kda.chunk"(%q, %k, %v, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       split = false, state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x16xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x16xf16>, tensor<?x4x16x32xf32>)
  return
}

// -----

func.func @prepared_type(
    %q: tensor<1x8x2x32xf16>, %k: tensor<1x8x2x32xf16>, %g: tensor<1x8x4x32xf16>, %beta: tensor<1x8x4xf16>) {
  // expected-error @+1 {{result 'decays' must be tensor<?x4x32xf32>}}
  %0:8 = "kda.prepare"(%q, %k, %g, %beta)
      {scale = 0.5, normalize = false, gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}
      : (tensor<1x8x2x32xf16>, tensor<1x8x2x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4xf16>)
        -> (tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x64xf16>,
        tensor<1x8x4x64xf16>, tensor<?x4x32xf16>, tensor<1x8x4x64xf16>, tensor<1x8x4x64xf16>)
  return
}

// -----

func.func @chunk_length(
    %read_keys: tensor<1x8x4x32xf16>, %write_keys: tensor<1x8x4x32xf16>, %solver: tensor<1x8x4x32xf16>,
    %decays: tensor<?x4x32xf32>, %v: tensor<1x8x4x16xf16>) {
  // expected-error @+1 {{'solver': found chunk length 32, expected 64}}
  %0 = "kda.segment_starts"(%read_keys, %write_keys, %solver, %decays, %v)
      {state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 1, 0, 0>}
      : (tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<?x4x32xf32>, tensor<1x8x4x16xf16>)
        -> (tensor<?x4x16x32xf32>)
  return
}

// -----

func.func @carried_width(
    %read_keys: tensor<1x8x4x512xf16>, %write_keys: tensor<1x8x4x512xf16>, %solver: tensor<1x8x4x64xf16>,
    %decays: tensor<?x4x512xf32>, %v: tensor<1x8x4x16xf16>) {
  // expected-error @+1 {{'read_keys': found key width 512, expected at most 256}}
  %0 = "kda.segment_starts"(%read_keys, %write_keys, %solver, %decays, %v)
      {state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 1, 0, 0>}
      : (tensor<1x8x4x512xf16>, tensor<1x8x4x512xf16>, tensor<1x8x4x64xf16>, tensor<?x4x512xf32>,
        tensor<1x8x4x16xf16>) -> (tensor<?x4x16x32xf32>)
  return
}

// -----

func.func @starts_type(
    %read_keys: tensor<1x8x4x32xf16>, %write_keys: tensor<1x8x4x32xf16>, %solver: tensor<1x8x4x64xf16>,
    %decays: tensor<?x4x32xf32>, %v: tensor<1x8x4x16xf16>) {
  // expected-error @+1 {{result 'result' must be tensor<?x4x16x32xf32>}}
  %0 = "kda.segment_starts"(%read_keys, %write_keys, %solver, %decays, %v)
      {state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 1, 0, 0>}
      : (tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x64xf16>, tensor<?x4x32xf32>, tensor<1x8x4x16xf16>)
        -> (tensor<?x4x32x16xf32>)
  return
}

// -----

func.func @two_starts(
    %queries: tensor<1x8x4x32xf16>, %read_keys: tensor<1x8x4x32xf16>, %write_keys: tensor<1x8x4x32xf16>,
    %scores: tensor<1x8x4x64xf16>, %solver: tensor<1x8x4x64xf16>, %decays: tensor<?x4x32xf32>,
    %v: tensor<1x8x4x16xf16>, %initial_state: tensor<?x4x32x16xf32>, %starts: tensor<?x4x16x32xf32>) {
  // expected-error @+1 {{takes 'initial_state' or 'starts', not both}}
  %0:4 = "kda.scan"(%queries, %read_keys, %write_keys, %scores, %solver, %decays, %v, %initial_state, %starts)
      {state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 1>}
      : (tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x64xf16>, tensor<1x8x4x64xf16>,
        tensor<?x4x32xf32>, tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>, tensor<?x4x16x32xf32>)
        -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>, tensor<?x4x16x32xf16>, tensor<1x8x4x16xf16>)
  return
}

// -----

func.func @scanned_type(
    %queries: tensor<1x8x4x32xf16>, %read_keys: tensor<1x8x4x32xf16>, %write_keys: tensor<1x8x4x32xf16>,
    %scores: tensor<1x8x4x64xf16>, %solver: tensor<1x8x4x64xf16>, %decays: tensor<?x4x32xf32>,
    %v: tensor<1x8x4x16xf16>) {
  // expected-error @+1 {{result 'states' must be tensor<?x4x16x32xf16>}}
  %0:4 = "kda.scan"(%queries, %read_keys, %write_keys, %scores, %solver, %decays, %v)
      {state_v_first = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 0>}
      : (tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x32xf16>, tensor<1x8x4x64xf16>, tensor<1x8x4x64xf16>,
        tensor<?x4x32xf32>, tensor<1x8x4x16xf16>) -> (tensor<1x8x4x16xf16>, tensor<?x4x32x16xf32>,
        tensor<?x4x32x16xf32>, tensor<1x8x4x16xf16>)
  return
}
