// RUN: trilith-opt %s --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_70"} {
  // expected-error @below {{needs a module whose 'trilith.target' is one of}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{needs a name of a letter and then letters, digits or '_', found 'a.b'}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "a.b", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "gfx950"} {
  // expected-error @below {{needs whole warps of 64 and at most 1024 threads, found 96}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "k", threads = 96, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{needs whole warps of 32 and at most 1024 threads, found 1056}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "k", threads = 1056, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  // expected-error @below {{shared_bytes must be 0 to 65536, found 65537}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "k", threads = 128, shared_bytes = 65537, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{resident must be 1 to 32, found 0}}
  "simt.kernel"() ({
  ^bb0:
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 0} : () -> ()
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{takes !llvm.ptr<1> or i32 on sm_80, found !llvm.ptr}}
  "simt.kernel"() ({
  ^bb0(%map: !llvm.ptr):
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

// expected-error @below {{'simt.thread_id' op belongs inside a 'simt.kernel'}}
%0 = "simt.thread_id"() : () -> i32

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    // expected-error @below {{'math.tanh' op does not belong in a 'simt.kernel'}}
    %0 = math.tanh %f32 : f32
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{gives f64, which the registers of sm_90a cannot hold}}
    %0 = arith.constant 0.0 : f64
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{gives vector<2x2xf32>, which the registers}}
    %0 = arith.constant dense<0.0> : vector<2x2xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_75"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{gives bf16, which the registers of sm_75 cannot hold}}
    %0 = arith.constant 0.0 : bf16
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0(%buffer: !llvm.ptr<1>):
    %true = arith.constant true
    // expected-error @below {{gives !llvm.ptr<1>, which the registers}}
    %0 = arith.select %true, %buffer, %buffer : !llvm.ptr<1>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    // expected-error @below {{must be a number or a dense list of them}}
    %0 = arith.constant sparse<[[0]], [1]> : vector<4xi32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f32 = arith.constant 0.0 : f32
    // expected-error @below {{rounds to nearest, and takes no rounding mode}}
    %0 = arith.truncf %f32 downward : f32 to f16
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f16 = arith.constant 0.0 : f16
    // expected-error @below {{'math.exp2' op works on f32, found f16}}
    %0 = math.exp2 %f16 : f16
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %f16 = arith.constant 0.0 : f16
    // expected-error @below {{'math.log2' op works on f32, found f16}}
    %0 = math.log2 %f16 : f16
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{needs one constant position}}
    %0 = vector.extract %v4xf32[-1] : f32 from vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}

// -----

module attributes {trilith.target = "sm_90a"} {
  "simt.kernel"() ({
  ^bb0:
    %v4xf32 = arith.constant dense<0.0> : vector<4xf32>
    // expected-error @below {{must not leave an element undefined}}
    %0 = vector.shuffle %v4xf32, %v4xf32 [0, -1] : vector<4xf32>, vector<4xf32>
  }) {sym_name = "k", threads = 128, shared_bytes = 0, resident = 1} : () -> ()
}
