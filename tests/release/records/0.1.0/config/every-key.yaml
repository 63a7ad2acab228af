model: acme/model
pipeline-parallel-size: 2
tensor-parallel-size: 8
data-parallel-size: 3
devices-per-host: 4
device: tpu
tpu: v6e:2x4
slices: 6
placement-group: reserved
ray-address: 127.0.0.1:6379
host: 0.0.0.0
grpc-port: 9100
http-port: 8100
api-key:
- first
- second
api-key-file: keys.txt
admin-key: third
admin-key-file: admins.txt
ssl-certfile: chain.pem
ssl-keyfile: key.pem
ssl-ca-certs: clients.pem
log-requests: false
served-model-name: assistant
chat-template: chat.jinja
tool-call-parser: llama3_json
dtype: bfloat16
model-impl: flax
quantization: int8
kv-cache-dtype: fp8
enable-expert-parallel: true
enable-lora: true
lora-modules:
- sql=acme/sql
- name: chat
  path: acme/chat
  base_model_name: m
max-loras: 5
max-lora-rank: 32
max-cpu-loras: 11
speculative-config:
  method: draft_model
  model: acme/draft
  num_speculative_tokens: 4
  quantization: fp8
  draft_tensor_parallel_size: 8
  max_model_len: 2048
  disable_by_batch_size: 32
  num_speculative_tokens_per_batch_size:
  - - 1
    - 8
    - 4
  - - 9
    - 32
    - 2
  back_off: false
table-placement: disk
table-cache-dir: tables
load-format: runai_streamer
kernels: jax
max-model-len: 4096
max-num-seqs: 48
max-num-batched-tokens: 1024
max-mixed-prefill-tokens: 128
max-steps-in-flight: 7
kv-cache-tokens: 65536
gpu-memory-utilization: 0.8
enable-prefix-caching: false
compile-cache-dir: programs
placement-timeout: 61
link-timeout: 16.5
startup-timeout: 901
failure-timeout: 17
step-timeout: 301
recovery-timeout: 902
max-recoveries: 0
max-queued-requests: 99
drain-timeout: 26
