// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{result must be i32, found i64}}
    %0 = "simt.thread_id"() : () -> i64
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{result must be i32, found i64}}
    %0 = "simt.block_id"() : () -> i64
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{result must be i32, found i64}}
    %0 = "simt.block_count"() : () -> i64
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i64 = arith.constant 0 : i64
    // expected-error @below {{value must be i32, found i64}}
    %0 = "simt.uniform"(%i64) : (i64) -> i32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    // expected-error @below {{result must be i32, found f32}}
    %0 = "simt.uniform"(%i32) : (i32) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{result must be i1, found i32}}
    %0 = "simt.elect"() : () -> i32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.elect' op has no instruction on sm_80}}
    %0 = "simt.elect"() : () -> i1
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    // expected-error @below {{result must be f32, found i32}}
    %0 = "simt.shuffle_xor"(%f32) {mask = 1} : (f32) -> i32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    // expected-error @below {{mask must be 0 to 31, found 32}}
    %0 = "simt.shuffle_xor"(%f32) {mask = 32} : (f32) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    // expected-error @below {{mask must be 0 to 63, found 64}}
    %0 = "simt.shuffle_xor"(%f32) {mask = 64} : (f32) -> f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{count must be 24 to 256 in steps of 8, found 100}}
    "simt.set_registers"() {count = 100, increase = true} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{needs a kernel of whole warpgroups, found 160 threads}}
    "simt.set_registers"() {count = 24, increase = false} : () -> ()
  }) {sym_name = "k", threads = 160, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{'simt.set_registers' op has no instruction on gfx950}}
    "simt.set_registers"() {count = 24, increase = false} : () -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0:
    %value = arith.constant dense<0> : vector<2xi32>
    // expected-error @below {{has no instruction on sm_75}}
    %0 = "simt.warp_reduce"(%value) {kind = "max"} : (vector<2xi32>) -> vector<2xi32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %value = arith.constant dense<0> : vector<2xi32>
    // expected-error @below {{kind must be one of sum, max, min, found 'xor'}}
    %0 = "simt.warp_reduce"(%value) {kind = "xor"} : (vector<2xi32>) -> vector<2xi32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %value = arith.constant dense<0> : vector<2xi64>
    // expected-error @below {{needs i32 elements, found vector<2xi64>}}
    %0 = "simt.warp_reduce"(%value) {kind = "sum"} : (vector<2xi64>) -> vector<2xi64>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %value = arith.constant dense<0> : vector<2xi32>
    // expected-error @below {{result must be vector<2xi32>, found vector<2xf32>}}
    %0 = "simt.warp_reduce"(%value) {kind = "min"} : (vector<2xi32>) -> vector<2xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  "simt.kernel"() ({
  ^bb0:
    %value = arith.constant dense<0> : vector<2xi32>
    // expected-error @below {{needs f32 elements, found vector<2xi32>}}
    "simt.schedule_barrier"(%value) : (vector<2xi32>) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %i32 = arith.constant 0 : i32
    %vector = vector.broadcast %i32 : i32 to vector<2xi32>
    // expected-error @below {{needs f32 elements, found vector<2xi32>}}
    "simt.schedule_barrier"(%vector) : (vector<2xi32>) -> ()
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}
