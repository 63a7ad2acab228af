import pytest
from grpc import StatusCode
from transformers import AutoTokenizer

from orchestrator.gateway.tokenizer import load_tokenizer
from sliceway import SlicewayError
from tests.support.checkpoints import copy_of, edit_json
from workers.checkpoint.sources import Folder
from workers.errors import CheckpointError

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
MESSAGES = [{"role": "user", "content": "ab {{ 1 + 1 }}"}]


@pytest.fixture
def folder(llama2_style, tmp_path):
    return copy_of(llama2_style, tmp_path)


@pytest.mark.parametrize("place", ["inline", "file"])
def test_c7_the_template_is_found_and_there_is_one_bos(folder, place):
    if place == "inline":
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = load_tokenizer(Folder(folder))
    ids = tokenizer.encode_chat(MESSAGES)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert ids == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (ids[0], ids.count(1)) == (1, 1)
    with pytest.raises(SlicewayError, match=r"INVALID_ARGUMENT.*no tools here"):
        tokenizer.encode_chat([{"role": "tool", "content": ""}])


def test_c7_text_gets_one_bos_too(folder):
    tokenizer = load_tokenizer(Folder(folder))
    assert tokenizer.encode("ab") == AutoTokenizer.from_pretrained(folder).encode("ab")
    assert tokenizer.encode("ab")[0] == 1
    assert tokenizer.encode("<s>ab") == tokenizer.encode("ab")
    assert tokenizer.encode("<s><s>", add_special_tokens=False) == [1, 1]


def test_c7_a_missing_template_is_reported(folder):
    with pytest.raises(SlicewayError, match="no chat template") as refusal:
        load_tokenizer(Folder(folder)).encode_chat(MESSAGES)
    assert refusal.value.code is StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("{", "cannot load the tokenizer"),
    ],
)
def test_a_damaged_tokenizer_is_reported(folder, content, message):
    (folder / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(Folder(folder))
