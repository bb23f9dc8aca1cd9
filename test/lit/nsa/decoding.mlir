// RUN: trilith-opt %s --canonicalize --composite-to-tile --pretty | filecheck %s

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<?x?x2x16xf16>
!gate = tensor<?x?x2xf32>
!table = tensor<?x?xi32>
!lengths = tensor<?xi32>

// The updated cache is the argument itself. Lists that nothing uses are passed to no kernel.
// CHECK-LABEL: func.func @step
// CHECK-SAME: (%keys: memref<?x32x2x16xf16> {trilith.donated}
// CHECK-NOT: memref.alloc
// CHECK: tile.launch @nsa_append
// CHECK: %[[OUTPUT:.*]] = memref.alloc{{.*}} : memref<?x?x2x16xf16>
// CHECK: tile.launch @nsa_decode_scan
// CHECK-NOT: plan.reshape{{.*}}x2x4xi32>
// CHECK: tile.launch @nsa_decode_select
// CHECK: tile.launch @nsa_decode_merge
// CHECK-NEXT: return %[[OUTPUT]], %keys :
func.func @step(
    %keys: !pages {trilith.donated}, %values: !pages {trilith.donated},
    %pooled_keys: !pooled {trilith.donated}, %pooled_values: !pooled {trilith.donated},
    %new: !new, %gate: !gate, %table: !table, %lengths: !lengths) -> (!new, !pages) {
  %cache:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, !table, !lengths) -> (!pages, !pages, !pooled, !pooled)
  %0:2 = "nsa.paged_attention"(%new, %cache#0, %cache#1, %cache#2, %cache#3, %table, %lengths, %gate, %gate)
      {block_size = 16, slots = 4, window = 32, scale = 0.5,
       operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0>}
      : (!new, !pages, !pages, !pooled, !pooled, !table, !lengths, !gate, !gate) -> (!new, tensor<?x?x2x4xi32>)
  return %0#0, %cache#0 : !new, !pages
}

// The caller sees the update, so it stays although nothing here reads it.
// CHECK-LABEL: func.func @unused_results
// CHECK: tile.launch @nsa_append
func.func @unused_results(
    %keys: !pages {trilith.donated}, %values: !pages {trilith.donated},
    %pooled_keys: !pooled {trilith.donated}, %pooled_values: !pooled {trilith.donated},
    %new: !new, %table: !table, %lengths: !lengths) {
  %cache:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, !table, !lengths) -> (!pages, !pages, !pooled, !pooled)
  return
}
