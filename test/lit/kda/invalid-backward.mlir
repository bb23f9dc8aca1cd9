// RUN: trilith-opt %s --split-input-file --verify-diagnostics

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x3x128xf32>
!b = tensor<?x?x3xf32>
!a = tensor<?x?x3x64xf32>

func.func @f(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  // expected-error @below {{'g': found 3 heads, expected a multiple of the 2 heads of q}}
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x16xf32>

func.func @f(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  // expected-error @below {{'d_scores': found chunk length 16, expected 32 or 64}}
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

func.func @f(%q: !q, %g: !g, %b: !b, %a: !a) -> !g {
  // expected-error @below {{result 'new_dq' must hold floats in the shape of 'dq'}}
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g) -> (!b, !g, !b, !g)
  return %0#1 : !g
}

// -----

!q = tensor<?x?x2x128xbf16>
!g = tensor<?x?x2x128xf32>
!b = tensor<?x?x2xf32>
!a = tensor<?x?x2x64xf32>

func.func @f(%q: !q, %g: !g, %b: !b, %a: !a, %cu: tensor<?xi32>) -> !g {
  // expected-error @below {{'q': found batch ?, expected 1, since cu_seqlens packs the sequences}}
  %0:4 = "kda.intra_backward"(%q, %q, %g, %b, %a, %a, %g, %g, %b, %g, %cu)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1>, safe_gate = true}
    : (!q, !q, !g, !b, !a, !a, !g, !g, !b, !g, tensor<?xi32>) -> (!g, !g, !b, !g)
  return %0#1 : !g
}

// -----

!k = tensor<?x?x2x32xf16>
!v = tensor<?x?x2x16xf16>
!a = tensor<?x?x2x32xf16>
!d = tensor<?x2x32xf32>
!s = tensor<?x2x32x16xf32>
!h = tensor<?x2x16x32xf16>

func.func @f(%k: !k, %v: !v, %a: !a, %d: !d) {
  // expected-error @below {{'scores': found chunk length 32, expected 64}}
  %0:3 = "kda.scan_backward"(%k, %k, %k, %a, %a, %a, %d, %v)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0>, state_v_first = false}
    : (!k, !k, !k, !a, !a, !a, !d, !v) -> (!s, !h, !v)
  return
}

// -----

!k = tensor<?x?x2x512xf16>
!v = tensor<?x?x2x16xf16>
!a = tensor<?x?x2x64xf16>
!d = tensor<?x2x512xf32>
!s = tensor<?x2x512x16xf32>
!h = tensor<?x2x16x512xf16>

func.func @f(%k: !k, %v: !v, %a: !a, %d: !d) {
  // expected-error @below {{'queries': found key width 512, expected at most 256}}
  %0:3 = "kda.scan_backward"(%k, %k, %k, %a, %a, %a, %d, %v)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0>, state_v_first = false}
    : (!k, !k, !k, !a, !a, !a, !d, !v) -> (!s, !h, !v)
  return
}

// -----

!k = tensor<?x?x2x32xf16>
!v = tensor<?x?x2x16xf16>
!a = tensor<?x?x2x64xf16>
!d = tensor<?x2x32xf32>
!s = tensor<?x2x32x16xf32>
!h = tensor<?x2x16x32xf16>

func.func @f(%k: !k, %v: !v, %a: !a, %d: !d) {
  // expected-error @below {{result 'd_states' must be}}
  %0:3 = "kda.scan_backward"(%k, %k, %k, %a, %a, %a, %d, %v)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0>, state_v_first = false}
    : (!k, !k, !k, !a, !a, !a, !d, !v) -> (!s, !s, !v)
  return
}

// -----

!k = tensor<?x?x2x32xf16>
!v = tensor<?x?x2x16xf16>
!a = tensor<?x?x2x64xf16>
!d = tensor<?x2x32xf32>
!s = tensor<?x2x32x16xf32>
!h = tensor<?x2x16x32xf16>

func.func @f(%k: !k, %v: !v, %a: !a, %d: !d, %cu: tensor<?xi32>) {
  // expected-error @below {{'queries': found batch ?, expected 1, since cu_seqlens packs the sequences}}
  %0:3 = "kda.scan_backward"(%k, %k, %k, %a, %a, %a, %d, %v, %cu)
    {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 1, 1, 0, 1>, state_v_first = false}
    : (!k, !k, !k, !a, !a, !a, !d, !v, tensor<?xi32>) -> (!s, !h, !v)
  return
}

// -----

!x = tensor<?x?x2x16xf16>
!b = tensor<?x?x2xf16>
!h = tensor<?x2x16x16xf16>

func.func @f(%x: !x, %b: !b, %h: !h) {
  // expected-error @below {{result 'dbeta' must be}}
  %0:5 = "kda.inputs_backward"(%x, %x, %x, %x, %b, %h, %x, %x, %h, %x)
    {resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 0>,
     operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>, scale = 1.0, normalize = false,
     gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false}
    : (!x, !x, !x, !x, !b, !h, !x, !x, !h, !x) -> (!x, !x, !x, !x, !x)
  return
}

// -----

!x = tensor<?x?x2x16xf16>
!b = tensor<?x?x2xf16>
!h = tensor<?x2x16x16xf16>

func.func @f(%x: !x, %b: !b, %h: !h) {
  // expected-error @below {{must give 0 gradients in 'd_parameters', found 1}}
  %0:6 = "kda.inputs_backward"(%x, %x, %x, %x, %b, %h, %x, %x, %h, %x)
    {resultSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1>,
     operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0>, scale = 1.0, normalize = false,
     gate_form = "given", lower_bound = 0.0, beta_form = "given", safe_gate = false}
    : (!x, !x, !x, !x, !b, !h, !x, !x, !h, !x) -> (!x, !x, !x, !x, !b, !b)
  return
}

// -----

!g = tensor<?x?x2x16xf32>
!a = tensor<2xf32>

func.func @f(%g: !g, %a: !a) {
  // expected-error @below {{has nothing to do for a given gate}}
  %0:2 = "kda.gate_backward"(%g, %g)
    {resultSegmentSizes = array<i32: 1, 1>,
     operandSegmentSizes = array<i32: 1, 1, 0, 0>, gate_form = "given", lower_bound = 0.0}
    : (!g, !g) -> (!g, !a)
  return
}

// -----

!g = tensor<?x?x2x16xf32>
!a = tensor<2xf32>

func.func @f(%g: !g, %a: !a) {
  // expected-error @below {{result 'dg' must be}}
  %0:2 = "kda.gate_backward"(%g, %g, %a)
    {resultSegmentSizes = array<i32: 1, 1>,
     operandSegmentSizes = array<i32: 1, 1, 1, 0>, gate_form = "softplus", lower_bound = 0.0}
    : (!g, !g, !a) -> (!a, !a)
  return
}

// -----

!g = tensor<?x?x2x16xf32>
!a = tensor<2xf32>

func.func @f(%g: !g, %a: !a) {
  // expected-error @below {{result 'd_a_log' must be}}
  %0:2 = "kda.gate_backward"(%g, %g, %a)
    {resultSegmentSizes = array<i32: 1, 1>,
     operandSegmentSizes = array<i32: 1, 1, 1, 0>, gate_form = "softplus", lower_bound = 0.0}
    : (!g, !g, !a) -> (!g, !g)
  return
}
