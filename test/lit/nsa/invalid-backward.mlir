// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @dq(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q) {
  // expected-error @+1 {{result 'dq' must be tensor<1x?x8x32xf16>}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q) -> (!k, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @dk(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q) {
  // expected-error @+1 {{result 'dk' must be tensor<1x?x2x32xf16>}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q) -> (!q, !q, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @dv(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q) {
  // expected-error @+1 {{result 'dv' must be tensor<1x?x2x32xf16>}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q) -> (!q, !k, !q, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @d_gate_without_a_gate(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q) {
  // expected-error @+1 {{result 'd_gate' must be tensor<1x?x8xf32>}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q) -> (!q, !k, !k, tensor<1x?x8xf16>)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @d_gate(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %gate: tensor<1x?x8xf16>) {
  // expected-error @+1 {{result 'd_gate' must be tensor<1x?x8xf16>}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do, %gate)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, tensor<1x?x8xf16>) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @d_output(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !k) {
  // expected-error @+1 {{'d_output' must have query head count 8 like 'q', found 2}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !k) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @d_lse(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %d_lse: tensor<1x?x8xf16>) {
  // expected-error @+1 {{'d_lse' must hold f32, found f16}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do, %d_lse)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, tensor<1x?x8xf16>) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @addend(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %rest: !q) {
  // expected-error @+1 {{'dk_addend' must have key head count 2 like 'k', found 8}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do, %rest)
      {window = 32, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q, !q) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @window(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q) {
  // expected-error @+1 {{window must be 1 or more, found 0}}
  %0:4 = "nsa.window_attention_backward"(%q, %k, %v, %o, %lse, %do)
      {window = 0, scale = 0.5, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>}
      : (!q, !k, !k, !q, !row, !q) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @compressed_block_size(%q: !q, %kc: !k, %vc: !k, %o: !q, %lse: !row, %do: !q, %length: index) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:4 = "nsa.compressed_attention_backward"(%q, %kc, %vc, %o, %lse, %do, %length)
      {block_size = 0, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, index) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @compressed_key_length(%q: !q, %kc: !k, %vc: !k, %o: !q, %lse: !row, %do: !q, %length: i32) {
  // expected-error @+1 {{'key_length' must be of type index, found i32}}
  %0:4 = "nsa.compressed_attention_backward"(%q, %kc, %vc, %o, %lse, %do, %length)
      {block_size = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, i32) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @compressed_stride(%q: !q, %kc: !k, %vc: !k, %o: !q, %lse: !row, %do: !q, %length: index) {
  // expected-error @+1 {{'stride': found 32, expected at most the entry length 16}}
  %0:4 = "nsa.compressed_attention_backward"(%q, %kc, %vc, %o, %lse, %do, %length)
      {block_size = 16, stride = 32, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, index) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!bounds = tensor<?xi32>

func.func @compressed_entry_starts_of_a_batch(
    %q: !q, %kc: !k, %vc: !k, %o: !q, %lse: !row, %do: !q, %length: index, %entries: !bounds) {
  // expected-error @+1 {{'cu_seqlens_q': found None, expected the tokens' boundaries beside cu_entries}}
  %0:4 = "nsa.compressed_attention_backward"(%q, %kc, %vc, %o, %lse, %do, %length, %entries)
      {block_size = 16, stride = 16, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 1>}
      : (!q, !k, !k, !q, !row, !q, index, !bounds) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @selected_block_size(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %lists: !lists) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0:4 = "nsa.selected_attention_backward"(%q, %k, %v, %o, %lse, %do, %lists)
      {block_size = 0, slots = 4, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @selected_no_slots(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %lists: !lists) {
  // expected-error @+1 {{slots must be 1 or more, found 0}}
  %0:4 = "nsa.selected_attention_backward"(%q, %k, %v, %o, %lse, %do, %lists)
      {block_size = 16, slots = 0, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> (!q, !k, !k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>
!lists = tensor<1x?x2x4xi32>

func.func @selected_short_lists(%q: !q, %k: !k, %v: !k, %o: !q, %lse: !row, %do: !q, %lists: !lists) {
  // expected-error @+1 {{slots must not exceed the list length 4 of 'block_indices', found 5}}
  %0:4 = "nsa.selected_attention_backward"(%q, %k, %v, %o, %lse, %do, %lists)
      {block_size = 16, slots = 5, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0>}
      : (!q, !k, !k, !q, !row, !q, !lists) -> (!q, !k, !k, !row)
  return
}

// -----

!k = tensor<1x?x2x32xf16>

func.func @compress_block_size(%k: !k, %kc: !k) {
  // expected-error @+1 {{block_size must be 1 or more, found 0}}
  %0 = "nsa.compress_backward"(%k, %kc)
      {block_size = 0, operandSegmentSizes = array<i32: 1, 1, 0, 0>}
      : (!k, !k) -> !k
  return
}

// -----

!bounds = tensor<?xi32>

func.func @compress_packed_batch(%k: tensor<2x?x2x32xf16>, %kc: tensor<2x?x2x32xf16>, %cu: !bounds) {
  // expected-error @+1 {{'x': found batch 2, expected 1, since cu_seqlens packs the sequences}}
  %0 = "nsa.compress_backward"(%k, %kc, %cu)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 0, 1>}
      : (tensor<2x?x2x32xf16>, tensor<2x?x2x32xf16>, !bounds) -> tensor<2x?x2x32xf16>
  return
}

// -----

!k = tensor<1x?x2x32xf16>

func.func @compress_gradient(%k: !k, %kc: tensor<1x?x2x32xf32>) {
  // expected-error @+1 {{'d_result' must hold f16 like 'x', found f32}}
  %0 = "nsa.compress_backward"(%k, %kc)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 0, 0>}
      : (!k, tensor<1x?x2x32xf32>) -> !k
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>

func.func @compress_result(%k: !k, %kc: !k) {
  // expected-error @+1 {{result 'result' must be tensor<1x?x2x32xf16>}}
  %0 = "nsa.compress_backward"(%k, %kc)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 0, 0>}
      : (!k, !k) -> !q
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!row = tensor<1x?x8xf32>

func.func @gate_d_output(%o: !q, %gate: !row, %do: tensor<1x?x8x32xf32>) {
  // expected-error @+1 {{'d_output' must hold f16 like 'branch', found f32}}
  %0:2 = "nsa.gate_backward"(%o, %gate, %do)
      : (!q, !row, tensor<1x?x8x32xf32>) -> (!q, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!k = tensor<1x?x2x32xf16>
!row = tensor<1x?x8xf32>

func.func @gate_d_branch(%o: !q, %gate: !row, %do: !q) {
  // expected-error @+1 {{result 'd_branch' must be tensor<1x?x8x32xf16>}}
  %0:2 = "nsa.gate_backward"(%o, %gate, %do)
      : (!q, !row, !q) -> (!k, !row)
  return
}

// -----

!q = tensor<1x?x8x32xf16>
!row = tensor<1x?x8xf32>

func.func @gate_d_gate(%o: !q, %gate: !row, %do: !q) {
  // expected-error @+1 {{result 'd_gate' must be tensor<1x?x8xf32>}}
  %0:2 = "nsa.gate_backward"(%o, %gate, %do)
      : (!q, !row, !q) -> (!q, tensor<1x?x8xf16>)
  return
}
