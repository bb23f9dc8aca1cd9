// RUN: trilith-opt %s --composite-to-tile="target=sm_90a" --canonicalize --cse --pretty | filecheck %s --check-prefixes=CHECK,HOPPER
// RUN: trilith-opt %s --composite-to-tile="target=gfx950" --canonicalize --cse --pretty | filecheck %s --check-prefixes=CHECK,CDNA

// One body serves both targets. The schedule chooses its instruction and its roles.
// HOPPER: module attributes {trilith.stage = "tile", trilith.target = "sm_90a"}
// CDNA:   module attributes {trilith.stage = "tile", trilith.target = "gfx950"}
// CHECK:  tile.kernel @markov_logits
// HOPPER-SAME: ) warps={{[0-9]+}}, producer_registers={{[1-9]}}
// CDNA-SAME:   ) warps={{[0-9]+}}, resident=
// CHECK:  tile.gather
// CHECK:  scf.for
// CHECK:  tile.produce
// HOPPER: tile.mma{{.*}}instruction="wgmma"
// CDNA:   tile.mma{{.*}}instruction="mfma_16x16x32"
// CHECK:  tile.wait
// CHECK:  tile.store

// Tensors become buffers, and sizes that the verifier could not compare are compared at each call.
// CHECK:      func.func @head(%[[BASE:[^:]*]]: memref<?x512xf16>, %[[IDS:[^:]*]]: memref<?xi64>,
// CHECK-SAME:   -> memref<?x512xf16>
// CHECK:      cf.assert {{.*}}"'previous_token_ids' of dspark.markov_logits must have the {{.*}} of 'base_logits'"
// CHECK:      %[[RESULT:.*]] = memref.alloc
// CHECK:      tile.launch @markov_logits {{.*}} arguments=[{{.*}}%[[BASE]], %[[IDS]], {{.*}}%[[RESULT]]
// CHECK-NEXT: return %[[RESULT]]
func.func @head(%base: tensor<?x512xf16>, %ids: tensor<?xi64>, %w1: tensor<100x64xf16>, %w2: tensor<64x512xf16>)
    -> tensor<?x512xf16> {
  %0 = "dspark.markov_logits"(%base, %ids, %w1, %w2) {vocabulary_major = false}
      : (tensor<?x512xf16>, tensor<?xi64>, tensor<100x64xf16>, tensor<64x512xf16>) -> tensor<?x512xf16>
  return %0 : tensor<?x512xf16>
}
