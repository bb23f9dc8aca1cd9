// RUN: trilith-opt %s --composite-to-tile --split-input-file --verify-diagnostics

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @not_donated(
    %new: !new, %keys: !pages, %values: !pages,
    %pooled_keys: !pooled, %pooled_values: !pooled,
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{updates 'key_pages' in place, so the function must mark that argument 'trilith.donated'}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_values, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}

// -----

!pages = tensor<?x32x2x16xf16>
!pooled = tensor<?x2x2x16xf16>
!new = tensor<2x1x2x16xf16>
func.func @one_buffer_for_two_caches(
    %new: !new, %keys: !pages {trilith.donated}, %values: !pages {trilith.donated},
    %pooled_keys: !pooled {trilith.donated}, %pooled_values: !pooled {trilith.donated},
    %table: tensor<?x?xi32>, %lengths: tensor<2xi32>) {
  // expected-error @+1 {{updates 'pooled_keys' in place, so it may take that value only once}}
  %0:4 = "nsa.append"(%new, %new, %keys, %values, %pooled_keys, %pooled_keys, %table, %lengths)
      {block_size = 16, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>}
      : (!new, !new, !pages, !pages, !pooled, !pooled, tensor<?x?xi32>, tensor<2xi32>)
      -> (!pages, !pages, !pooled, !pooled)
  return
}
