---
# The staging server.
model: acme/model

pp: 2
TP:	4
--dp: "3"
max_model_len: 4096  # A comment.
max-num-seqs: ~
no-enable-prefix-caching: yes
log-requests: Off
served-model-name: 1.10
api-key: 007
lora-modules: sql=acme/sql
speculative-config: '{"method": "eagle3", "model": "acme/head", "num_speculative_tokens": 3}'
