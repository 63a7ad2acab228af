"""Text to token ids and back, with the model's own tokenizer."""

import hashlib
from collections.abc import Sequence
from typing import Any

from orchestrator.gateway.refusals import invalid

_PIECE = 1 << 16  # Characters.


class Tokenizer:
    """Threads may share it."""

    def __init__(self, pretrained: Any, context: int = 0) -> None:
        # Well over the context, so that clients can measure a text before they shorten it.
        self._max_tokens = max(2 * context, 1 << 18)
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.added_ids = {entry.content: token for token, entry in added.items()}
        self.size: int = max(self._backend.get_vocab_size(), max(added, default=0) + 1)
        self.digest = hashlib.sha256(self.to_json().encode()).hexdigest()[:32]
        self._texts: dict[int, str] = {}
        self._bos_id: int | None = pretrained.bos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _PIECE:
            self._check_length(text)
        encoding = self._encode(text, add_special_tokens)
        ids: list[int] = encoding.ids
        # Text that brings its own BOS does not get a second.
        if ids[:2] == [self._bos_id] * 2 and encoding.special_tokens_mask[0]:
            return ids[1:]
        return ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if len(token_ids) > _PIECE // 16:  # Only this form lets other threads run meanwhile.
            return str(self._backend.decode_batch([token_ids], skip_special_tokens)[0])
        return str(self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def decode_one(self, token: int) -> str:
        if (text := self._texts.get(token)) is None:
            text = self._texts[token] = self.decode([token])
        return text

    def check_count(self, tokens: int) -> None:
        if tokens > self._max_tokens:
            raise invalid(f"the prompt is too long: it has over {self._max_tokens} tokens")

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def _check_length(self, text: str) -> None:
        """Encoding takes hundreds of bytes a token, so a huge text is first counted in pieces."""
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(self._encode(text[start : start + _PIECE], False))
            self.check_count(count)

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        # Unlike the backend's `encode`, this lets other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
