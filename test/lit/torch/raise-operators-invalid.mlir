// RUN: trilith-opt %s --split-input-file --verify-diagnostics --torch-raise-operators

!x = !torch.vtensor<[2,8,1,8],f16>
func.func @unknown(%x: !x) -> !x {
  // expected-error @below {{cannot be raised as torch.trilith.nsa_expand: no kernel of trilith computes it}}
  %0 = torch.operator "torch.trilith.nsa_expand"(%x) : (!x) -> !x
  return %0 : !x
}

// -----

!x = !torch.vtensor<[2,8,1,8],f16>
func.func @too_few(%x: !x) -> !x {
  // expected-error @below {{found 1 operands, expected 3}}
  %0 = torch.operator "torch.trilith.nsa_compress"(%x) : (!x) -> !x
  return %0 : !x
}

// -----

!x = !torch.vtensor<[2,8,1,8],f16>
func.func @variable_block_size(%x: !x, %size: !torch.int) -> !x {
  %none = torch.constant.none
  // expected-error @below {{block_size: found a value of type !torch.int, expected a constant}}
  %0 = torch.operator "torch.trilith.nsa_compress"(%x, %none, %size) : (!x, !torch.none, !torch.int) -> !x
  return %0 : !x
}

// -----

!x = !torch.vtensor<[?,?,?,8],f16>
func.func @dynamic_heads(%x: !x) -> !x {
  %size = torch.constant.int 4
  %none = torch.constant.none
  // expected-error @below {{x: found a dynamic key head count in !torch.vtensor<[?,?,?,8],f16>, expected a static one}}
  %0 = torch.operator "torch.trilith.nsa_compress"(%x, %none, %size) : (!x, !torch.none, !torch.int) -> !x
  return %0 : !x
}

// -----

!x = !torch.vtensor<[2,8,1,8],f16>
func.func @wrong_result(%x: !x) -> !x {
  %size = torch.constant.int 4
  %none = torch.constant.none
  // expected-error @below {{found a result of type !torch.vtensor<[2,8,1,8],f16>, expected !torch.vtensor<[2,2,1,8],f16>}}
  %0 = torch.operator "torch.trilith.nsa_compress"(%x, %none, %size) : (!x, !torch.none, !torch.int) -> !x
  return %0 : !x
}
