"""From logits to tokens, on the last stage."""
