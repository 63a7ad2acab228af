"""Tokenizers and chat templates as they are published and saved, judged by `tokenizers`."""

import hashlib
import json

import pytest
import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from orchestrator.config.settings import Settings
from orchestrator.planning.model import inspect_model
from orchestrator.text.processor import load_processor
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tokenizer_files import load_pretrained
from tests.support.checkpoints import copy_of, edit_json
from tests.support.vocabularies import TEKKEN_SPECIALS, byte_level, write_tekken, write_tokenizer
from workers.checkpoint.sources import Folder
from workers.errors import CheckpointError

TEXTS = ["Steps:\n\n1. Wash", "ab 12 ab", " AB é\u0301 ", "<s>ab</s>ab<unk>", "<|endoftext|>ab"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def load(folder):
    return load_pretrained(Folder(folder))


def assert_ids_are_those_of_the_file(folder):
    ours = load(folder).backend_tokenizer
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        ids = theirs.encode(text).ids
        assert ours.encode(text).ids == ids
        assert ours.decode(ids, False) == theirs.decode(ids, False)


def processor_of(folder):
    settings = Settings(load_format="dummy")
    return load_processor(inspect_model(str(folder), settings), settings)


def test_smollm_keeps_its_digits_apart(smollm):
    assert_ids_are_those_of_the_file(smollm)


def _splits_digits(backend):
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])


def _lowers_case(backend):
    backend.normalizer = normalizers.Lowercase()


def _adds_a_bos(backend):
    bos = "<|endoftext|>"
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, 259)])


def _strips_a_space(backend):
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)])


def _ignores_merges(backend):
    pieces = backend.get_vocab(with_added_tokens=False)
    backend.model = tokenizers.models.BPE(pieces, [], ignore_merges=True)


def _has_a_token_that_the_settings_lack(backend):
    backend.add_tokens(["Wash"])


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizerFast"])
@pytest.mark.parametrize(
    "change",
    [
        *(_splits_digits, _lowers_case, _adds_a_bos, _strips_a_space, _ignores_merges),
        _has_a_token_that_the_settings_lack,
    ],
)
def test_no_step_of_tokenizer_json_is_lost_to_a_class(tmp_path, name, change):
    backend = byte_level()
    change(backend)
    listed = {259: {"content": "<|endoftext|>", "special": True, "normalized": False}}
    write_tokenizer(tmp_path, backend, tokenizer_class=name, added_tokens_decoder=listed)
    assert_ids_are_those_of_the_file(tmp_path)
    assert load(tmp_path).eos_token_id == 259  # Only the class says so.


def test_llama_2_marks_a_space_after_a_special_token(llama2_style, tmp_path):
    folder = copy_of(llama2_style, tmp_path)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert_ids_are_those_of_the_file(folder)


def _as_qwen_publishes_it():
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    backend = byte_level(pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(**options)]))
    backend.normalizer = normalizers.NFC()
    backend.post_processor = processors.ByteLevel(**options)
    return backend


def _with_marked_spaces(specials):
    pieces = [*specials, *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], **options))
    backend.add_special_tokens(specials)
    return backend, [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _as_later_llamas_publish_it():
    backend, steps = _with_marked_spaces(["<unk>", "<s>", "</s>"])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return backend


def _as_gemma_publishes_it():
    backend, steps = _with_marked_spaces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"])
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("GPT2Tokenizer", byte_level),
        ("Qwen2Tokenizer", _as_qwen_publishes_it),
        ("LlamaTokenizer", _as_later_llamas_publish_it),
        ("GemmaTokenizer", _as_gemma_publishes_it),
        ("PreTrainedTokenizerFast", byte_level),
    ],
)
def test_a_tokenizer_that_transformers_gets_right_keeps_its_digest(tmp_path, name, make):
    """The first release hashed what AutoTokenizer built, and its streams must still resume."""
    write_tokenizer(tmp_path, make(), tokenizer_class=name)
    assert_ids_are_those_of_the_file(tmp_path)
    built = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str()
    assert Tokenizer(load(tmp_path)).digest == hashlib.sha256(built.encode()).hexdigest()[:32]


def test_the_settings_add_tokens_and_a_clash_with_tokenizer_json_is_logged(tmp_path, caplog):
    listed = {260: {"content": "<|turn|>", "special": True}}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed}
    write_tokenizer(tmp_path, byte_level(), **settings)
    assert Tokenizer(load(tmp_path)).encode("<|turn|><|endoftext|>") == [260, 259]
    assert "tokenizer_config.json" not in caplog.text

    clashing = {259: {"content": "<|turn|>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=clashing, add_bos_token=True)
    assert_ids_are_those_of_the_file(tmp_path)
    assert "gives '<|turn|>' the id 259, but with tokenizer.json it has 260" in caplog.text
    assert "has add_bos_token, but the post_processor of tokenizer.json adds none" in caplog.text


@pytest.mark.parametrize(
    ("named", "expected"), [(7, {7, 260}), ([7, 8], {7, 8, 260}), (None, {260})]
)
def test_generation_ends_at_the_configs_eos_and_at_the_tokenizers(tmp_path, named, expected):
    backend = byte_level(specials=["<|endoftext|>", "<|im_end|>"])
    write_tokenizer(tmp_path, backend, eos_token="<|im_end|>")
    edit_json(tmp_path / "config.json", **CONFIG, eos_token_id=named)
    assert processor_of(tmp_path).eos_ids == expected


@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_files_saved_with_a_bom_and_crlf_give_the_same_tokenizer(tmp_path, form):
    backend = byte_level()
    write_tokenizer(tmp_path, backend, tokenizer_class="GPT2Tokenizer")
    if form == "vocab.json":
        (tmp_path / "tokenizer.json").unlink()
        backend.model.save(str(tmp_path))
    edit_json(tmp_path / "config.json", **CONFIG)
    edit_json(tmp_path / "special_tokens_map.json", eos_token="<|endoftext|>")
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}\né")
    digest = processor_of(tmp_path).tokenizer.digest
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    processor = processor_of(tmp_path)
    assert (processor.tokenizer.digest, processor.eos_ids) == (digest, {259})
    assert processor.tokenizer.encode("ab 12") == backend.encode("ab 12").ids
    assert load(tmp_path).chat_template == "{{ messages }}\né"


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    pretrained = load(write_tekken(tmp_path))
    ranks = [256, 257, ord(" "), ord("1"), ord("2")]  # The pattern keeps digits apart.
    expected = [1, 3, *(rank + TEKKEN_SPECIALS for rank in ranks)]
    assert Tokenizer(pretrained).encode("[INST]ab ab 12") == expected
    assert pretrained.eos_token_id == 2


@pytest.mark.parametrize(
    ("inline", "files", "expected"),
    [
        ("inline", {"chat_template.jinja": "file"}, "file"),
        (None, {"chat_template.json": json.dumps({"chat_template": "json"})}, "json"),
        ("inline", {"chat_template.json": json.dumps({"chat_template": "json"})}, "inline"),
        ("inline", {"chat_template.jinja": "\n"}, "inline"),
        ([{"name": "default", "template": "listed"}], {}, "listed"),
        (
            "inline",
            {"additional_chat_templates/tool_use.jinja": "tools", "other/rag.jinja": "stray"},
            {"default": "inline", "tool_use": "tools"},
        ),
    ],
)
def test_chat_templates_are_gathered_from_every_place(tmp_path, inline, files, expected):
    write_tokenizer(tmp_path, byte_level(), chat_template=inline)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert load(tmp_path).chat_template == expected


@pytest.mark.parametrize("tag", ["{% endif %}", "{% endif -%}"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n", "\n\n\n", " \n", "\n  \n"])
def test_blank_space_after_a_template_is_logged_if_it_reaches_prompts(
    tmp_path, caplog, tag, ending
):
    write_tokenizer(tmp_path, byte_level())
    (tmp_path / "chat_template.jinja").write_text("{% if messages %}ab" + tag + ending)
    prompt = load(tmp_path).apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    if prompt == "ab":
        assert "blank space" not in caplog.text
    else:
        assert f"ends every prompt with the blank space {prompt[2:]!r}" in caplog.text


def test_a_template_that_is_not_utf8_text_is_refused_by_name(tmp_path):
    write_tokenizer(tmp_path, byte_level(), chat_template=5)
    with pytest.raises(CheckpointError, match="must be text, not 5"):
        load(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }} é", "cp1252")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        load(tmp_path)
