module attributes {attn.format_version = 3 : i64} {
  "attn.graph"() ({
    %0 = "attn.tensor"() {name = "q", shape = [12, 4, 16], strides = [64, 16, 1]} : () -> tensor<12x4x16xbf16> loc(#loc1)
    %1 = "attn.tensor"() {name = "k", shape = [90, 2, 16], strides = [32, 16, 1]} : () -> tensor<90x2x16xsi8> loc(#loc2)
    %2 = "attn.tensor"() {name = "v", shape = [90, 2, 16], strides = [32, 16, 1]} : () -> tensor<90x2x16xf8E4M3FN> loc(#loc2)
    %3 = "attn.tensor"() {name = "descale_k", shape = [3, 2], strides = [2, 1]} : () -> tensor<3x2xf32> loc(#loc3)
    %4 = "attn.tensor"() {name = "descale_v", shape = [3, 2], strides = [2, 1]} : () -> tensor<3x2xf32> loc(#loc3)
    %5 = "attn.tensor"() {name = "seq_len_q", shape = [3], strides = [1]} : () -> tensor<3xi32> loc(#loc4)
    %6 = "attn.tensor"() {name = "cu_seq_len_q", shape = [4], strides = [1]} : () -> tensor<4xi32> loc(#loc4)
    %7 = "attn.tensor"() {name = "seq_len_kv", shape = [3], strides = [1]} : () -> tensor<3xi32> loc(#loc4)
    %8 = "attn.tensor"() {name = "cu_seq_len_kv", shape = [4], strides = [1]} : () -> tensor<4xi32> loc(#loc4)
    %9:7 = "attn.sdpa"(%0, %1, %2, %3, %4, %5, %7, %6, %8) ({
    }, {
    }) {inputs = ["descale_k", "descale_v", "seq_len_q", "seq_len_kv", "cu_seq_len_q", "cu_seq_len_kv"], outputs = ["o", "lse", "max", "sum_exp", "rng_dump", "amax_s", "amax_o"]} : (tensor<12x4x16xbf16>, tensor<90x2x16xsi8>, tensor<90x2x16xf8E4M3FN>, tensor<3x2xf32>, tensor<3x2xf32>, tensor<3xi32>, tensor<3xi32>, tensor<4xi32>, tensor<4xi32>) -> (tensor<12x4x16xbf16>, tensor<4x12xf32>, tensor<4x12xf32>, tensor<4x12xf32>, tensor<3x4x12x90xf32>, tensor<1xf32>, tensor<1xf32>) loc(#loc5)
    "attn.output"(%9#0) {name = "o", strides = [64, 16, 1]} : (tensor<12x4x16xbf16>) -> () loc(#loc6)
  }) {io_dtype = "bf16", name = "serving"} : () -> () loc(#loc)
} loc(#loc)
#loc = loc("write.py":53:9)
#loc1 = loc("write.py":54:9)
#loc2 = loc("write.py":55:13)
#loc3 = loc("write.py":56:22)
#loc4 = loc("write.py":59:27)
#loc5 = loc("write.py":60:14)
#loc6 = loc("write.py":60:5)
