# One stage over a v6e slice of 16 chips. The model is gated: set secrets.hubToken too.
model: meta-llama/Llama-3.1-70B-Instruct
tpu:
  generation: v6e
  topology: 4x4
  slices: 1
  hostsPerSlice: 4
server:
  pipeline-parallel-size: 1
  tensor-parallel-size: 16
  max-model-len: 8192
# Every host has a part of every layer, so it may download the whole checkpoint of 132 GiB.
modelCache:
  size: 160Gi
