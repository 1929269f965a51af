// RUN: not attncc opt %s --split-input-file | FileCheck %s

// CHECK: %[[CACHE:.*]] = "attn.append_kv"
// CHECK: "attn.output"(%[[CACHE]])
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}it must name each operand once
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "k"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}its results must be ('k_cache',)
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["v_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}descale_k must be an input of the graph: by value if it is one descale
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %descale_k = "attn.tensor"() {name = "descale_k", shape = []} : () -> tensor<f32>
  %cache = "attn.append_kv"(%k, %slot_mapping, %descale_k) {inputs = ["k", "slot_mapping", "descale_k"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>, tensor<f32>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// The rules that a call is held to apply here too.
// CHECK: Error: {{.*}}k_cache has shape ('pages', 3, 'page_size', 32); it must be [any, 2, any, 32]
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["k_cache"], cache_shape = ["pages", 3, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<?x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}gives k_cache as tensor<4x2x?x32xbf16>
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<4x2x?x32xbf16>
  "attn.output"(%cache) {name = "k_cache"} : (tensor<4x2x?x32xbf16>) -> ()
}) {io_dtype = "f32", name = "g"} : () -> ()

// -----

// CHECK: Error: {{.*}}k_cache must be only an output
"attn.graph"() ({
  %k = "attn.tensor"() {name = "k", shape = ["S", 2, 32]} : () -> tensor<?x2x32xbf16>
  %slot_mapping = "attn.tensor"() {name = "slot_mapping", shape = ["S"]} : () -> tensor<?xi64>
  %cache = "attn.append_kv"(%k, %slot_mapping) {inputs = ["k", "slot_mapping"], outputs = ["k_cache"], cache_shape = ["pages", 2, "page_size"]} : (tensor<?x2x32xbf16>, tensor<?xi64>) -> tensor<?x2x?x32xbf16>
}) {io_dtype = "f32", name = "g"} : () -> ()
