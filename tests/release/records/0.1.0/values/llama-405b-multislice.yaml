# Two stages, each over a v6e slice of 32 chips. The model is gated: set secrets.hubToken too.
model: meta-llama/Llama-3.1-405B-Instruct
tpu:
  generation: v6e
  topology: 4x8
  slices: 2
  hostsPerSlice: 8
server:
  pipeline-parallel-size: 2
  tensor-parallel-size: 32
  max-model-len: 8192
# A host downloads the files of its own stage: about half of the checkpoint's 756 GiB.
modelCache:
  size: 440Gi
