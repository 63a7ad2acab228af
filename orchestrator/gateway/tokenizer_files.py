"""Loads a checkpoint's tokenizer and chat templates from its files."""

from typing import Any

from workers.checkpoint.headers import refuse_lfs_pointer
from workers.checkpoint.sources import Source, read_local_start
from workers.errors import CheckpointError

_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
_OTHER_FILES = {
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
}


def load_pretrained(source: Source) -> Any:
    """transformers' tokenizer; None if the checkpoint comes without one."""
    files = source.files()
    if not files & _VOCABULARY_FILES:
        return None
    paths = [source.fetch(file) for file in sorted(files & (_VOCABULARY_FILES | _OTHER_FILES))]
    for path in paths:
        if path.name != "tokenizer.model" or "tokenizer.json" not in files:
            refuse_lfs_pointer(read_local_start(path, 64)[0], f"{source.name}/{path.name}")

    from transformers import AutoTokenizer  # Slow to import, so it overlaps with starting Ray.

    try:
        pretrained = AutoTokenizer.from_pretrained(paths[0].parent, trust_remote_code=False)
    except Exception as error:
        cause = "it needs remote code, which is never run" if "remote_code" in str(error) else error
        raise CheckpointError(f"cannot load the tokenizer of {source.name}: {cause}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise CheckpointError(f"cannot load the tokenizer of {source.name}: add a tokenizer.json")
    return pretrained
