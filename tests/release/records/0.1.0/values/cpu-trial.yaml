# A small model in two stages, on any cluster with 4 cores and 10 GiB to spare.
model: HuggingFaceTB/SmolLM2-135M-Instruct
cpu:
  workers: 2
server:
  pipeline-parallel-size: 2
  max-model-len: 2048
  kv-cache-tokens: 8192
modelCache:
  size: 1Gi
head:
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {memory: 4Gi}
worker:
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
