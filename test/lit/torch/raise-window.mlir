// RUN: trilith-opt %S/Inputs/window-decomposed.mlir --torch-raise-patterns --pretty > %t
// RUN: trilith-opt %S/Inputs/window.mlir --torch-raise-patterns --pretty >> %t
// RUN: filecheck %s < %t
// RUN: not grep -E "bmm|softmax|scaled_dot_product" %t

// Near misses are left exactly as they were.
// RUN: trilith-opt %S/Inputs/window-misses.mlir > %t.before
// RUN: trilith-opt %S/Inputs/window-decomposed-misses.mlir >> %t.before
// RUN: trilith-opt %S/Inputs/window-misses.mlir --torch-raise-patterns > %t.after
// RUN: trilith-opt %S/Inputs/window-decomposed-misses.mlir --torch-raise-patterns >> %t.after
// RUN: diff %t.before %t.after

// The keys are neither widened nor copied for each query head.
// CHECK-LABEL: func.func @decomposed(
// CHECK: torch_c.to_builtin_tensor {{.*}} -> tensor<?x?x2x32xf16>
// CHECK: nsa.window_attention{{.*}} window=8, scale=0.176776{{[0-9]*}} : tensor<?x?x4x32xf16>

// CHECK-LABEL: func.func @decomposed_static
// CHECK: nsa.window_attention{{.*}} window=8, scale=0.25 : tensor<2x24x4x32xf16>

// CHECK-LABEL: func.func @whole(
// CHECK-NOT: arange
// CHECK: torch_c.to_builtin_tensor {{.*}} -> tensor<?x?x2x32xf16>
// CHECK: nsa.window_attention{{.*}} window=8, scale=0.176776{{[0-9]*}} : tensor<?x?x4x32xf16>

// CHECK-LABEL: func.func @whole_triangles
// CHECK: nsa.window_attention{{.*}} window=8

// CHECK-LABEL: func.func @whole_added
// CHECK: nsa.window_attention{{.*}} window=8
