// RUN: trilith-opt %s --split-input-file --verify-diagnostics --composite-to-tile="target=sm_80" --pretty | filecheck %s

// The longer site wins, another function's site is ignored, and the kernel reports what it got.
// CHECK:      module attributes {trilith.stage = "tile", trilith.target = "sm_80"}
// CHECK:      tile.kernel @markov_logits{{.*}} warps=8,
// CHECK-SAME:   trilith.schedule={overridden="0.depth 0.workgroup.warps", settings={
// CHECK-SAME:   0.columns=32, 0.depth=3,
// CHECK-SAME:   site="dspark.for_markov/dspark.markov_logits/{{[0-9a-f]+}}"}
module attributes {trilith.overrides = {
    dspark.for_markov = {"0.depth" = 1, "0.workgroup.warps" = 8},
    "dspark.for_markov/dspark.markov_logits" = {"0.depth" = 3},
    dspark.for_draft = {"0.columns" = 16}}} {
  func.func @head(%base: tensor<?x64xf16>, %ids: tensor<?xi64>, %w: tensor<64x64xf16>) -> tensor<?x64xf16> {
    %0 = "dspark.markov_logits"(%base, %ids, %w, %w) {vocabulary_major = false}
        : (tensor<?x64xf16>, tensor<?xi64>, tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<?x64xf16>
    return %0 : tensor<?x64xf16>
  }
}

// -----

module attributes {trilith.overrides = {dspark.for_markov = {"0.depth" = "deep"}}} {
  func.func @head(%base: tensor<?x64xf16>, %ids: tensor<?xi64>, %w: tensor<64x64xf16>) -> tensor<?x64xf16> {
    // expected-error @below {{cannot take 0.depth = 'deep': its schedule has 0.workgroup.warps = 4}}
    %0 = "dspark.markov_logits"(%base, %ids, %w, %w) {vocabulary_major = false}
        : (tensor<?x64xf16>, tensor<?xi64>, tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<?x64xf16>
    return %0 : tensor<?x64xf16>
  }
}

// -----

// expected-error @below {{needs 'trilith.overrides' to map each site to a dictionary of fields}}
module attributes {trilith.overrides = {dspark.for_markov = 3}} {
  func.func @head(%base: tensor<?x64xf16>, %ids: tensor<?xi64>, %w: tensor<64x64xf16>) -> tensor<?x64xf16> {
    %0 = "dspark.markov_logits"(%base, %ids, %w, %w) {vocabulary_major = false}
        : (tensor<?x64xf16>, tensor<?xi64>, tensor<64x64xf16>, tensor<64x64xf16>) -> tensor<?x64xf16>
    return %0 : tensor<?x64xf16>
  }
}
