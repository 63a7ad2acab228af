"""What kernels take and give beside plain arrays: a step's ragged batch, routes and samples."""

from typing import NamedTuple

import jax


class Batch(NamedTuple):
    """The tokens of all sequences lie end to end, padded to T; the sequences are padded to S.

    `kv_lens`, `query_starts` and `num_seqs` are the Pallas kernel's metadata.
    """

    num_tokens: jax.Array  # [1]
    num_seqs: jax.Array  # [1]
    token_ids: jax.Array  # [T]
    positions: jax.Array  # [T]
    sequences: jax.Array  # [T] The sequence that each token belongs to.
    kv_lens: jax.Array  # [S] Each sequence's length, with this step's tokens.
    query_starts: jax.Array  # [S + 1] Where each sequence's tokens begin; then num_tokens.
    logit_rows: jax.Array  # [S], or more if there may be draft tokens. The tokens that need logits.
    adapters: jax.Array  # [T] Each token's slot, or -1. It is empty if there are no slots.
    slots: jax.Array  # [S] Each sequence's row of the page table, and its place in any state.
    token_slots: jax.Array  # [T] Those of the tokens' sequences.
    page_table: jax.Array  # [all slots, pages per sequence] It stays on the device.


class Routes(NamedTuple):
    """The choices that fell to this device's E experts, as rows sorted by expert and then token."""

    tokens: jax.Array  # [T * K] The token of each row.
    places: jax.Array  # [T, K] The row of each choice, best first; -1 if its expert is elsewhere.
    gates: jax.Array  # [T, K] What each choice's result is multiplied by.
    sizes: jax.Array  # [E] The rows of each expert.
    rows: jax.Array  # [1] Their sum.


class Samples(NamedTuple):
    tokens: jax.Array  # [R] -1 where the logits were not finite.
    # These are set only in rows that asked for them.
    logprobs: jax.Array  # [R]
    top_ids: jax.Array  # [R, K]
    top_logprobs: jax.Array  # [R, K]
