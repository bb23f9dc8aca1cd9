// RUN: trilith-opt %S/Inputs/markov.mlir --torch-raise-patterns --pretty -o %t
// RUN: filecheck %s < %t
// RUN: not grep torch.aten.mm %t

// Near misses are left exactly as they were.
// RUN: trilith-opt %S/Inputs/markov-misses.mlir -o %t.before
// RUN: trilith-opt %S/Inputs/markov-misses.mlir --torch-raise-patterns -o %t.after
// RUN: diff %t.before %t.after

// The gather itself is left to wrap or refuse the ids.
// CHECK-LABEL: func.func @indexed
// CHECK: %[[V0:[0-9]+]] = torch.aten.arange %int136
// CHECK: %[[V2:[0-9]+]] = torch.aten.index.Tensor %[[V0]]
// CHECK: %[[V3:[0-9]+]] = torch_c.to_builtin_tensor %[[V2]]
// CHECK: dspark.markov_logits base_logits=%{{[0-9]+}}, previous_token_ids=%[[V3]], token_embedding=%{{[0-9]+}}, projection=%{{[0-9]+}} : tensor<?x136xf16>

// CHECK-LABEL: func.func @layers
// CHECK-NOT: torch.aten.embedding
// CHECK: torch.aten.index_select
// CHECK: dspark.markov_logits{{.*}} vocabulary_major=true

// CHECK-LABEL: func.func @addmm
// CHECK-NOT: convert_element_type
// CHECK: dspark.markov_logits{{.*}} : tensor<3x136xf16>
// CHECK-NOT: convert_element_type

// CHECK-LABEL: func.func @greedy
// CHECK: dspark.draft{{.*}} : tensor<?x1xi64>
// CHECK-NOT: argmax

// CHECK-LABEL: func.func @other_axis
// CHECK: dspark.markov_logits
// CHECK: torch.aten.argmax
