compile-cache-dir: /cache/programs
device: tpu
drain-timeout: 40
grpc-port: 9100
host: 0.0.0.0
http-port: 8100
lora-modules:
- sql=s3://models/sql
- name: chat
  path: s3://models/chat
model: s3://models/mark-model
pipeline-parallel-size: 2
slices: 2
speculative-config:
  method: ngram
  num_speculative_tokens: 5
table-cache-dir: /cache/models/tables
tpu: tpu7x:2x2x2
