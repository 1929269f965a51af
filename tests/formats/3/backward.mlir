module attributes {attn.format_version = 3 : i64} {
  "attn.graph"() ({
    %0 = "attn.tensor"() {name = "d_o", shape = [1, 2, 80, 16], strides = [2560, 1280, 16, 1]} : () -> tensor<1x2x80x16xbf16> loc(#loc1)
    %1 = "attn.tensor"() {name = "q", shape = [1, 2, 80, 16], strides = [2560, 1280, 16, 1]} : () -> tensor<1x2x80x16xbf16> loc(#loc1)
    %2 = "attn.tensor"() {name = "k", shape = [1, 2, 80, 16], strides = [2560, 1280, 16, 1]} : () -> tensor<1x2x80x16xbf16> loc(#loc1)
    %3 = "attn.tensor"() {name = "v", shape = [1, 2, 80, 16], strides = [2560, 1280, 16, 1]} : () -> tensor<1x2x80x16xbf16> loc(#loc1)
    %4 = "attn.tensor"() {name = "o", shape = [1, 2, 80, 16], strides = [2560, 1280, 16, 1]} : () -> tensor<1x2x80x16xbf16> loc(#loc1)
    %5 = "attn.tensor"() {name = "lse", shape = [1, 2, 80], strides = [160, 80, 1]} : () -> tensor<1x2x80xf32> loc(#loc2)
    %6:3 = "attn.sdpa_backward"(%1, %2, %3, %0, %4, %5) ({
    }, {
    }) {causal = true, inputs = ["d_o", "o", "lse"], outputs = ["dq", "dk", "dv"]} : (tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>, tensor<1x2x80xf32>) -> (tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>, tensor<1x2x80x16xbf16>) loc(#loc3)
    "attn.output"(%6#0) {name = "dq", strides = [2560, 1280, 16, 1]} : (tensor<1x2x80x16xbf16>) -> () loc(#loc4)
    "attn.output"(%6#1) {name = "dk", strides = [2560, 1280, 16, 1]} : (tensor<1x2x80x16xbf16>) -> () loc(#loc4)
    "attn.output"(%6#2) {name = "dv", strides = [2560, 1280, 16, 1]} : (tensor<1x2x80x16xbf16>) -> () loc(#loc4)
  }) {io_dtype = "bf16", name = "backward"} : () -> () loc(#loc)
} loc(#loc)
#loc = loc("write.py":28:9)
#loc1 = loc("write.py":29:24)
#loc2 = loc("write.py":30:42)
#loc3 = loc("write.py":30:9)
#loc4 = loc("write.py":32:9)
