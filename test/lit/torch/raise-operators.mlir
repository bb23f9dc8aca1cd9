// RUN: %python %S/Inputs/export.py operators | trilith-opt --torch-raise-operators --pretty -o %t
// RUN: filecheck %s < %t
// RUN: not grep torch.operator %t

// Ordinary ops stay, and batch and length stay dynamic.
// CHECK-LABEL: func.func @attention
// CHECK: %[[V0:[0-9]+]] = torch.aten.mul.Scalar %arg0
// CHECK: %[[V1:[0-9]+]] = torch_c.to_builtin_tensor %[[V0]] : !torch.vtensor<[?,?,4,32],f16> -> tensor<?x?x4x32xf16>
// CHECK: %output, %indices = nsa.attention q=%[[V1]], k=%{{[0-9]+}}, v=%{{[0-9]+}}, g_cmp=%{{[0-9]+}}, g_slc=%{{[0-9]+}}, g_swa=%{{[0-9]+}}, block_size=16, slots=4, window=8
// CHECK-NEXT: %[[V5:[0-9]+]] = torch_c.from_builtin_tensor %output
// CHECK-NEXT: return %[[V5]] :

// One composite op takes another's result directly, and a length is the size of a tensor.
// CHECK-LABEL: func.func @primitives
// CHECK: %[[V0:[0-9]+]] = torch_c.to_builtin_tensor %arg1
// CHECK: %compress = nsa.compress x=%[[V0]], block_size=8
// CHECK: %compress_0 = nsa.compress
// CHECK: %dim = tensor.dim %[[V0]], %c1
// CHECK: nsa.compressed_attention{{.*}} k=%compress, v=%compress_0, key_length=%dim

// CHECK-LABEL: func.func @computed_length
// CHECK: %[[V1:[0-9]+]] = torch.aten.mul.int
// CHECK: %[[V5:[0-9]+]] = torch.prim.ListConstruct %[[V1]]
// CHECK: %[[V6:[0-9]+]] = torch.aten.zeros %[[V5]]
// CHECK: %dim = tensor.dim %{{[0-9]+}}, %c0 : tensor<?xi8>
// CHECK: nsa.compressed_attention{{.*}} key_length=%dim

// CHECK-LABEL: func.func @chunk
// CHECK: %output_2, %final_state = kda.chunk{{.*}} : tensor<?x?x2x32xf16>, tensor<?x2x32x32xf32>
// CHECK-NEXT: %[[V5:[0-9]+]] = torch_c.from_builtin_tensor %output_2
// CHECK-NEXT: %[[V6:[0-9]+]] = torch_c.from_builtin_tensor %final_state
// CHECK-NEXT: return %[[V5]], %[[V6]] :

// The kernel reads a checkpoint's weight as it lies.
// CHECK-LABEL: func.func @markov
// CHECK-NOT: permute
// CHECK: dspark.markov_logits{{.*}} vocabulary_major=true

// An update in place arrives in its functional form, and torch-mlir returns the updated pool first.
// CHECK-LABEL: func.func @pooled
// CHECK: %output_2, %final_state = kda.recurrent
// CHECK-NEXT: %[[V4:[0-9]+]] = torch_c.from_builtin_tensor %output_2
// CHECK-NEXT: %[[V5:[0-9]+]] = torch_c.from_builtin_tensor %final_state
// CHECK-NEXT: return %[[V5]], %[[V4]] :

// CHECK-LABEL: func.func @window_backward
// CHECK: %output_1, %lse, %attention = nsa.window_attention
// CHECK: nsa.window_attention_backward{{.*}} attention=%output_1, lse=%lse, d_output=%output_1{{.*}} : tensor<?x?x4x32xf16>

// CHECK-LABEL: func.func @chunk_backward
// CHECK: %[[OUTPUT:[a-z_0-9]+]], {{.*}} = kda.chunk q=
// CHECK: kda.chunk_backward {{.*}} d_output=%[[OUTPUT]], {{.*}} : tensor<?x?x2x32xf16>
