// RUN: trilith-opt %s --simt-to-llvm --split-input-file --verify-diagnostics

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{'arith.constant' op does not belong to the simt stage}}
  %0 = arith.constant 0 : i32
}

// -----

// expected-error @below {{simt-to-llvm needs a module whose 'trilith.target' is one of}}
module {
}

// -----

module attributes {trilith.target = "sm_80"} {
  // expected-error @below {{'func.func' op has the name 'device', which the llvm stage gives to its kernels' module}}
  func.func @device() {
    return
  }
}
