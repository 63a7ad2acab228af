model: acme/model
speculative-config:
  method: ngram
  num_speculative_tokens: 5
  prompt_lookup_min: 3
  prompt_lookup_max: 6
