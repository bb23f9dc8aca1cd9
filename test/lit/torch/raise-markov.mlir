// RUN: trilith-opt %S/Inputs/markov.mlir --torch-raise-patterns -o %t
// RUN: filecheck %s < %t
// RUN: not grep torch.aten.mm %t

// Near misses are left exactly as they were.
// RUN: trilith-opt %S/Inputs/markov-misses.mlir -o %t.before
// RUN: trilith-opt %S/Inputs/markov-misses.mlir --torch-raise-patterns -o %t.after
// RUN: diff %t.before %t.after

// The gather itself is left to wrap or refuse the ids.
// CHECK-LABEL: func.func @indexed
// CHECK: %[[ROWS:.*]] = torch.aten.arange %int136
// CHECK: %[[WRAPPED:.*]] = torch.aten.index.Tensor %[[ROWS]]
// CHECK: %[[IDS:.*]] = torch_c.to_builtin_tensor %[[WRAPPED]]
// CHECK: "dspark.markov_logits"(%{{.*}}, %[[IDS]], {{.*}}vocabulary_major = false{{.*}} -> tensor<?x136xf16>

// CHECK-LABEL: func.func @layers
// CHECK-NOT: torch.aten.embedding
// CHECK: torch.aten.index_select
// CHECK: "dspark.markov_logits"{{.*}}vocabulary_major = true

// CHECK-LABEL: func.func @addmm
// CHECK-NOT: convert_element_type
// CHECK: "dspark.markov_logits"{{.*}} -> tensor<3x136xf16>
// CHECK-NOT: convert_element_type

// CHECK-LABEL: func.func @greedy
// CHECK: "dspark.draft"{{.*}} -> (tensor<?x1xi64>,
// CHECK-NOT: argmax

// CHECK-LABEL: func.func @other_axis
// CHECK: "dspark.markov_logits"
// CHECK: torch.aten.argmax
