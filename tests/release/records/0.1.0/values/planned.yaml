model: s3://models/llama
tpu:
  generation: v6e
  topology: 2x2
  slices: 2
  hostsPerSlice: 1
server:
  pipeline-parallel-size: 2
  tensor-parallel-size: 4
  enable-lora: true
  max-loras: 2
modelCache:
  size: 1Gi
