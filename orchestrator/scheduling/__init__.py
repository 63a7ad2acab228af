"""The scheduler: the queue, the batches and the KV pages. It does no I/O."""
