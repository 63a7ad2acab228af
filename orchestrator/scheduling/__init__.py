"""The queue, the batches and the KV pages. Integers only."""
