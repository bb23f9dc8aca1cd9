#loc = loc("nsa_attention")
module {
  func.func @nsa_attention(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_attention"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_attention"), %arg2: tensor<?x?x1x64xf16> {trilith.name = "v"} loc("nsa_attention"), %arg3: tensor<?x?x2xf16> {trilith.name = "g_cmp"} loc("nsa_attention"), %arg4: tensor<?x?x2xf16> {trilith.name = "g_slc"} loc("nsa_attention"), %arg5: tensor<?x?x2xf16> {trilith.name = "g_swa"} loc("nsa_attention")) -> (tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32>) {
    %0:2 = "nsa.attention"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>, scale = 1.250000e-01 : f64, slots = 4 : i64, window = 64 : i64} : (tensor<?x?x2x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x2xf16>, tensor<?x?x2xf16>, tensor<?x?x2xf16>) -> (tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_compress")
module {
  func.func @nsa_compress(%arg0: tensor<?x?x1x64xf16> {trilith.name = "x"} loc("nsa_compress")) -> tensor<?x?x1x64xf16> {
    %0 = "nsa.compress"(%arg0) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 0>} : (tensor<?x?x1x64xf16>) -> tensor<?x?x1x64xf16> loc(#loc)
    return %0 : tensor<?x?x1x64xf16> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_compressed_attention")
module {
  func.func @nsa_compressed_attention(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_compressed_attention"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_compressed_attention"), %arg2: tensor<?x?x1x64xf16> {trilith.name = "v"} loc("nsa_compressed_attention"), %arg3: tensor<?x0xi32> {trilith.name = "key_length"} loc("nsa_compressed_attention")) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>) {
    %c0 = arith.constant 0 : index loc(#loc)
    %dim = tensor.dim %arg3, %c0 : tensor<?x0xi32> loc(#loc)
    %0:3 = "nsa.compressed_attention"(%arg0, %arg1, %arg2, %dim) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0>, scale = 1.250000e-01 : f64, stride = 32 : i64} : (tensor<?x?x2x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x1x64xf16>, index) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>, tensor<?x?x2x64xf16>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x2x64xf16>, tensor<?x?x2xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_select_blocks")
module {
  func.func @nsa_select_blocks(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_select_blocks"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_select_blocks"), %arg2: tensor<?x?x2xf32> {trilith.name = "lse"} loc("nsa_select_blocks"), %arg3: tensor<?x0xi32> {trilith.name = "key_length"} loc("nsa_select_blocks")) -> tensor<?x?x1x4xi32> {
    %c0 = arith.constant 0 : index loc(#loc)
    %dim = tensor.dim %arg3, %c0 : tensor<?x0xi32> loc(#loc)
    %0 = "nsa.select_blocks"(%arg0, %arg1, %arg2, %dim) {block_size = 32 : i64, entry_length = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0>, scale = 1.250000e-01 : f64, stride = 32 : i64} : (tensor<?x?x2x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x2xf32>, index) -> tensor<?x?x1x4xi32> loc(#loc)
    return %0 : tensor<?x?x1x4xi32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_selected_attention")
module {
  func.func @nsa_selected_attention(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_selected_attention"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_selected_attention"), %arg2: tensor<?x?x1x64xf16> {trilith.name = "v"} loc("nsa_selected_attention"), %arg3: tensor<?x?x1x4xi32> {trilith.name = "block_indices"} loc("nsa_selected_attention")) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>) {
    %0:3 = "nsa.selected_attention"(%arg0, %arg1, %arg2, %arg3) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0>, scale = 1.250000e-01 : f64, slots = 4 : i64} : (tensor<?x?x2x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x1x4xi32>) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>, tensor<?x?x2x64xf16>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x2x64xf16>, tensor<?x?x2xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_window_attention")
module {
  func.func @nsa_window_attention(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_window_attention"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_window_attention"), %arg2: tensor<?x?x1x64xf16> {trilith.name = "v"} loc("nsa_window_attention")) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>) {
    %0:3 = "nsa.window_attention"(%arg0, %arg1, %arg2) {operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0>, scale = 1.250000e-01 : f64, window = 64 : i64} : (tensor<?x?x2x64xf16>, tensor<?x?x1x64xf16>, tensor<?x?x1x64xf16>) -> (tensor<?x?x2x64xf16>, tensor<?x?x2xf32>, tensor<?x?x2x64xf16>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x2x64xf16>, tensor<?x?x2xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_gated_combine")
module {
  func.func @nsa_gated_combine(%arg0: tensor<?x?x2x64xf16> {trilith.name = "branches[0]"} loc("nsa_gated_combine"), %arg1: tensor<?x?x2x64xf16> {trilith.name = "branches[1]"} loc("nsa_gated_combine"), %arg2: tensor<?x?x2x64xf16> {trilith.name = "branches[2]"} loc("nsa_gated_combine"), %arg3: tensor<?x?x2xf16> {trilith.name = "gates[0]"} loc("nsa_gated_combine"), %arg4: tensor<?x?x2xf16> {trilith.name = "gates[1]"} loc("nsa_gated_combine"), %arg5: tensor<?x?x2xf16> {trilith.name = "gates[2]"} loc("nsa_gated_combine")) -> tensor<?x?x2x64xf16> {
    %0 = "nsa.gated_combine"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5) {operandSegmentSizes = array<i32: 3, 3>} : (tensor<?x?x2x64xf16>, tensor<?x?x2x64xf16>, tensor<?x?x2x64xf16>, tensor<?x?x2xf16>, tensor<?x?x2xf16>, tensor<?x?x2xf16>) -> tensor<?x?x2x64xf16> loc(#loc)
    return %0 : tensor<?x?x2x64xf16> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_append")
module {
  func.func @nsa_append(%arg0: tensor<?x?x1x64xf16> {trilith.name = "k"} loc("nsa_append"), %arg1: tensor<?x?x1x64xf16> {trilith.name = "v"} loc("nsa_append"), %arg2: tensor<?x32x1x64xf16> {trilith.donated, trilith.name = "key_pages"} loc("nsa_append"), %arg3: tensor<?x32x1x64xf16> {trilith.donated, trilith.name = "value_pages"} loc("nsa_append"), %arg4: tensor<?x1x1x64xf16> {trilith.donated, trilith.name = "pooled_keys"} loc("nsa_append"), %arg5: tensor<?x1x1x64xf16> {trilith.donated, trilith.name = "pooled_values"} loc("nsa_append"), %arg6: tensor<?x?xi32> {trilith.name = "page_table"} loc("nsa_append"), %arg7: tensor<?xi32> {trilith.name = "lengths"} loc("nsa_append")) -> (tensor<?x32x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x1x1x64xf16>) {
    %0:4 = "nsa.append"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6, %arg7) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0>} : (tensor<?x?x1x64xf16>, tensor<?x?x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x?xi32>, tensor<?xi32>) -> (tensor<?x32x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x1x1x64xf16>) loc(#loc)
    return %0#0, %0#1, %0#2, %0#3 : tensor<?x32x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x1x1x64xf16> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("nsa_paged_attention")
module {
  func.func @nsa_paged_attention(%arg0: tensor<?x?x2x64xf16> {trilith.name = "q"} loc("nsa_paged_attention"), %arg1: tensor<?x32x1x64xf16> {trilith.name = "key_pages"} loc("nsa_paged_attention"), %arg2: tensor<?x32x1x64xf16> {trilith.name = "value_pages"} loc("nsa_paged_attention"), %arg3: tensor<?x1x1x64xf16> {trilith.name = "pooled_keys"} loc("nsa_paged_attention"), %arg4: tensor<?x1x1x64xf16> {trilith.name = "pooled_values"} loc("nsa_paged_attention"), %arg5: tensor<?x?xi32> {trilith.name = "page_table"} loc("nsa_paged_attention"), %arg6: tensor<?xi32> {trilith.name = "lengths"} loc("nsa_paged_attention"), %arg7: tensor<?x?x2xf16> {trilith.name = "g_cmp"} loc("nsa_paged_attention"), %arg8: tensor<?x?x2xf16> {trilith.name = "g_slc"} loc("nsa_paged_attention"), %arg9: tensor<?x?x2xf16> {trilith.name = "g_swa"} loc("nsa_paged_attention")) -> (tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32>) {
    %0:2 = "nsa.paged_attention"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6, %arg7, %arg8, %arg9) {block_size = 32 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, scale = 1.250000e-01 : f64, slots = 4 : i64, window = 64 : i64} : (tensor<?x?x2x64xf16>, tensor<?x32x1x64xf16>, tensor<?x32x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x1x1x64xf16>, tensor<?x?xi32>, tensor<?xi32>, tensor<?x?x2xf16>, tensor<?x?x2xf16>, tensor<?x?x2xf16>) -> (tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x2x64xf16>, tensor<?x?x1x4xi32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("kda_chunk")
module {
  func.func @kda_chunk(%arg0: tensor<?x?x1x32xf16> {trilith.name = "q"} loc("kda_chunk"), %arg1: tensor<?x?x1x32xf16> {trilith.name = "k"} loc("kda_chunk"), %arg2: tensor<?x?x1x32xf16> {trilith.name = "v"} loc("kda_chunk"), %arg3: tensor<?x?x1x32xf16> {trilith.name = "g"} loc("kda_chunk"), %arg4: tensor<?x?x1xf16> {trilith.name = "beta"} loc("kda_chunk"), %arg5: tensor<1xf32> {trilith.name = "A_log"} loc("kda_chunk"), %arg6: tensor<32xf32> {trilith.name = "dt_bias"} loc("kda_chunk")) -> (tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32>) {
    %0:2 = "kda.chunk"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6) {beta_form = "sigmoid", gate_form = "bounded", lower_bound = -5.000000e+00 : f64, normalize = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 0, 0>, safe_gate = true, scale = 0.17677669529663689 : f64, split = false, state_v_first = false} : (tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1xf16>, tensor<1xf32>, tensor<32xf32>) -> (tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("kda_pooled")
module {
  func.func @kda_pooled(%arg0: tensor<?x?x1x32xf16> {trilith.name = "q"} loc("kda_pooled"), %arg1: tensor<?x?x1x32xf16> {trilith.name = "k"} loc("kda_pooled"), %arg2: tensor<?x?x1x32xf16> {trilith.name = "v"} loc("kda_pooled"), %arg3: tensor<?x?x1x32xf16> {trilith.name = "g"} loc("kda_pooled"), %arg4: tensor<?x?x1xf16> {trilith.name = "beta"} loc("kda_pooled"), %arg5: tensor<1xf32> {trilith.name = "A_log"} loc("kda_pooled"), %arg6: tensor<32xf32> {trilith.name = "dt_bias"} loc("kda_pooled"), %arg7: tensor<?x1x32x32xf32> {trilith.donated, trilith.name = "initial_state"} loc("kda_pooled"), %arg8: tensor<?xi32> {trilith.name = "ssm_state_indices"} loc("kda_pooled")) -> (tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32>) {
    %0:2 = "kda.recurrent"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6, %arg7, %arg8) {beta_form = "sigmoid", gate_form = "bounded", lower_bound = -5.000000e+00 : f64, normalize = true, null_slot = -1 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0>, scale = 0.17677669529663689 : f64, state_v_first = false} : (tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1xf16>, tensor<1xf32>, tensor<32xf32>, tensor<?x1x32x32xf32>, tensor<?xi32>) -> (tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32>) loc(#loc)
    return %0#0, %0#1 : tensor<?x?x1x32xf16>, tensor<?x1x32x32xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("kda_gate")
module {
  func.func @kda_gate(%arg0: tensor<?x?x1x32xf16> {trilith.name = "g"} loc("kda_gate"), %arg1: tensor<1xf32> {trilith.name = "A_log"} loc("kda_gate"), %arg2: tensor<32xf32> {trilith.name = "dt_bias"} loc("kda_gate")) -> tensor<?x?x1x32xf32> {
    %0 = "kda.gate"(%arg0, %arg1, %arg2) {gate_form = "bounded", lower_bound = -5.000000e+00 : f64, operandSegmentSizes = array<i32: 1, 1, 1>} : (tensor<?x?x1x32xf16>, tensor<1xf32>, tensor<32xf32>) -> tensor<?x?x1x32xf32> loc(#loc)
    return %0 : tensor<?x?x1x32xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("kda_intra_backward")
module {
  func.func @kda_intra_backward(%arg0: tensor<?x?x1x32xf16> {trilith.name = "q"} loc("kda_intra_backward"), %arg1: tensor<?x?x1x32xf16> {trilith.name = "k"} loc("kda_intra_backward"), %arg2: tensor<?x?x1x32xf32> {trilith.name = "g"} loc("kda_intra_backward"), %arg3: tensor<?x?x1xf16> {trilith.name = "beta"} loc("kda_intra_backward"), %arg4: tensor<?x?x1x64xf32> {trilith.name = "dAqk"} loc("kda_intra_backward"), %arg5: tensor<?x?x1x64xf32> {trilith.name = "dAkk"} loc("kda_intra_backward"), %arg6: tensor<?x?x1x32xf32> {trilith.name = "dq"} loc("kda_intra_backward"), %arg7: tensor<?x?x1x32xf32> {trilith.name = "dk"} loc("kda_intra_backward"), %arg8: tensor<?x?x1xf32> {trilith.name = "db"} loc("kda_intra_backward"), %arg9: tensor<?x?x1x32xf32> {trilith.name = "dg"} loc("kda_intra_backward")) -> (tensor<?x?x1x32xf32>, tensor<?x?x1x32xf32>, tensor<?x?x1xf32>, tensor<?x?x1x32xf32>) {
    %0:4 = "kda.intra_backward"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5, %arg6, %arg7, %arg8, %arg9) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0>, safe_gate = true} : (tensor<?x?x1x32xf16>, tensor<?x?x1x32xf16>, tensor<?x?x1x32xf32>, tensor<?x?x1xf16>, tensor<?x?x1x64xf32>, tensor<?x?x1x64xf32>, tensor<?x?x1x32xf32>, tensor<?x?x1x32xf32>, tensor<?x?x1xf32>, tensor<?x?x1x32xf32>) -> (tensor<?x?x1x32xf32>, tensor<?x?x1x32xf32>, tensor<?x?x1xf32>, tensor<?x?x1x32xf32>) loc(#loc)
    return %0#0, %0#1, %0#2, %0#3 : tensor<?x?x1x32xf32>, tensor<?x?x1x32xf32>, tensor<?x?x1xf32>, tensor<?x?x1x32xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("markov_logits")
module {
  func.func @markov_logits(%arg0: tensor<?x256xf16> {trilith.name = "base_logits"} loc("markov_logits"), %arg1: tensor<?xi64> {trilith.name = "previous_token_ids"} loc("markov_logits"), %arg2: tensor<256x64xf16> {trilith.name = "token_embedding"} loc("markov_logits"), %arg3: tensor<256x64xf16> {trilith.name = "projection_t"} loc("markov_logits")) -> tensor<?x256xf16> {
    %0 = "dspark.markov_logits"(%arg0, %arg1, %arg2, %arg3) {vocabulary_major = true} : (tensor<?x256xf16>, tensor<?xi64>, tensor<256x64xf16>, tensor<256x64xf16>) -> tensor<?x256xf16> loc(#loc)
    return %0 : tensor<?x256xf16> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_draft")
module {
  func.func @dspark_draft(%arg0: tensor<?x3x256xf16> {trilith.name = "base_logits"} loc("dspark_draft"), %arg1: tensor<?xi64> {trilith.name = "anchor_ids"} loc("dspark_draft"), %arg2: tensor<256x64xf16> {trilith.name = "token_embedding"} loc("dspark_draft"), %arg3: tensor<256x64xf16> {trilith.name = "projection_t"} loc("dspark_draft")) -> tensor<?x3xi64> {
    %0:3 = "dspark.draft"(%arg0, %arg1, %arg2, %arg3) {head = "vanilla", operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0, 0, 0, 0>, valid_columns = 256 : i64, vocabulary_major = true} : (tensor<?x3x256xf16>, tensor<?xi64>, tensor<256x64xf16>, tensor<256x64xf16>) -> (tensor<?x3xi64>, tensor<?x3x256xf32>, tensor<?x3x64xf16>) loc(#loc)
    return %0#0 : tensor<?x3xi64> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_confidence")
module {
  func.func @dspark_confidence(%arg0: tensor<?x3x64xf16> {trilith.name = "hidden_states"} loc("dspark_confidence"), %arg1: tensor<1x128xf16> {trilith.name = "weight"} loc("dspark_confidence"), %arg2: tensor<1xf16> {trilith.name = "bias"} loc("dspark_confidence"), %arg3: tensor<?xi64> {trilith.name = "anchor_ids"} loc("dspark_confidence"), %arg4: tensor<?x3xi64> {trilith.name = "tokens"} loc("dspark_confidence"), %arg5: tensor<256x64xf16> {trilith.name = "token_embedding"} loc("dspark_confidence")) -> tensor<?x3xf32> {
    %0 = "dspark.confidence"(%arg0, %arg1, %arg2, %arg3, %arg4, %arg5) {operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1>} : (tensor<?x3x64xf16>, tensor<1x128xf16>, tensor<1xf16>, tensor<?xi64>, tensor<?x3xi64>, tensor<256x64xf16>) -> tensor<?x3xf32> loc(#loc)
    return %0 : tensor<?x3xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_schedule")
module {
  func.func @dspark_schedule(%arg0: tensor<?x3xf32> {trilith.name = "confidence_logits"} loc("dspark_schedule"), %arg1: tensor<?xf32> {trilith.name = "step_curve"} loc("dspark_schedule")) -> (tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>) {
    %0:5 = "dspark.schedule"(%arg0, %arg1) {calibrated = false, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 0, 1>} : (tensor<?x3xf32>, tensor<?xf32>) -> (tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32>) loc(#loc)
    return %0#0, %0#1, %0#2, %0#3, %0#4 : tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32>, tensor<1xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_allocate")
module {
  func.func @dspark_allocate(%arg0: tensor<?x3xf32> {trilith.name = "confidence_logits"} loc("dspark_allocate"), %arg1: tensor<1xi64> {trilith.name = "budget"} loc("dspark_allocate")) -> (tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32>) {
    %0:4 = "dspark.allocate"(%arg0, %arg1) {calibrated = false, fixed_temperatures = array<f64>, operandSegmentSizes = array<i32: 1, 0, 1, 0>} : (tensor<?x3xf32>, tensor<1xi64>) -> (tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32>) loc(#loc)
    return %0#0, %0#1, %0#2, %0#3 : tensor<?xi32>, tensor<?x3xf32>, tensor<1xi32>, tensor<1xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_verify")
module {
  func.func @dspark_verify(%arg0: tensor<?x3xi64> {trilith.name = "draft_tokens"} loc("dspark_verify"), %arg1: tensor<?x4x256xf16> {trilith.name = "target_logits"} loc("dspark_verify")) -> (tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32>) {
    %0 = "dspark.judge"(%arg0, %arg1) {operandSegmentSizes = array<i32: 1, 0, 1, 0, 0, 0, 0>, valid_columns = 256 : i64} : (tensor<?x3xi64>, tensor<?x4x256xf16>) -> tensor<?x4xi64> loc(#loc)
    %1:4 = "dspark.accept"(%arg0, %0) {operandSegmentSizes = array<i32: 1, 0, 1, 0>} : (tensor<?x3xi64>, tensor<?x4xi64>) -> (tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32>) loc(#loc)
    return %1#0, %1#1, %1#2, %1#3 : tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
#loc = loc("dspark_accept")
module {
  func.func @dspark_accept(%arg0: tensor<?x3xi64> {trilith.name = "draft_tokens"} loc("dspark_accept"), %arg1: tensor<?x4xi64> {trilith.name = "target_tokens"} loc("dspark_accept")) -> (tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32>) {
    %0:4 = "dspark.accept"(%arg0, %arg1) {operandSegmentSizes = array<i32: 1, 0, 1, 0>} : (tensor<?x3xi64>, tensor<?x4xi64>) -> (tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32>) loc(#loc)
    return %0#0, %0#1, %0#2, %0#3 : tensor<?xi32>, tensor<?x4xi64>, tensor<?xi32>, tensor<?xi32> loc(#loc)
  } loc(#loc)
} loc(#loc)
// -----
module {
  func.func @dspark_primitives(%arg0: tensor<?x3x256xf16> {trilith.name = "base_logits"}, %arg1: tensor<?xi64> {trilith.name = "anchor_ids"}, %arg2: tensor<256x64xf16> {trilith.name = "token_embedding"}, %arg3: tensor<64x256xf16> {trilith.name = "projection_t"}) -> (tensor<?x1xi64>, tensor<?x256xf32>) {
    %0 = "dspark.gather"(%arg1, %arg2) : (tensor<?xi64>, tensor<256x64xf16>) -> tensor<?x64xf16>
    %1 = "dspark.project"(%0, %arg3) {vocabulary_major = false} : (tensor<?x64xf16>, tensor<64x256xf16>) -> tensor<?x256xf32>
    %2 = "dspark.slice"(%arg0) {position = 0 : i64} : (tensor<?x3x256xf16>) -> tensor<?x256xf16>
    %3 = "dspark.add"(%2, %1) {valid_columns = 256 : i64} : (tensor<?x256xf16>, tensor<?x256xf32>) -> tensor<?x256xf32>
    %4 = "dspark.pick"(%3) {input_vocabulary = 0 : i64, operandSegmentSizes = array<i32: 1, 0, 0, 0>, position = 0 : i64} : (tensor<?x256xf32>) -> tensor<?xi64>
    %5 = "dspark.stack"(%4) {operandSegmentSizes = array<i32: 1>} : (tensor<?xi64>) -> tensor<?x1xi64>
    return %5, %3 : tensor<?x1xi64>, tensor<?x256xf32>
  }
}
