import pytest
from grpc import StatusCode
from transformers import AutoTokenizer

from orchestrator import limits
from orchestrator.text.chat_template import ChatTemplate
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.tokenizer_files import load_pretrained
from sliceway import SlicewayError
from sliceway.requests import chat_message
from tests.support.checkpoints import copy_of, edit_json
from workers.checkpoint.sources import Folder
from workers.errors import CheckpointError

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'judge' %}{{ raise_exception('no judges here') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
MESSAGES = [{"role": "user", "content": "ab {{ 1 + 1 }}"}]


def load_tokenizer(source):
    return Tokenizer(load_pretrained(source))


def render(folder, messages=MESSAGES, **options):
    return ChatTemplate(load_pretrained(Folder(folder))).render(
        chat_message(messages, options).chat
    )


@pytest.fixture
def folder(llama2_style, tmp_path):
    return copy_of(llama2_style, tmp_path)


@pytest.mark.parametrize("place", ["inline", "file"])
def test_the_template_is_found_and_there_is_one_bos(folder, place):
    if place == "inline":
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    ids = load_tokenizer(Folder(folder)).encode(render(folder), add_special_tokens=False)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert ids == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (ids[0], ids.count(1)) == (1, 1)
    with pytest.raises(SlicewayError, match=r"INVALID_ARGUMENT.*no judges here"):
        render(folder, [{"role": "judge", "content": ""}])


def test_text_gets_one_bos_too(folder):
    tokenizer = load_tokenizer(Folder(folder))
    assert tokenizer.encode("ab") == AutoTokenizer.from_pretrained(folder).encode("ab")
    assert tokenizer.encode("ab")[0] == 1
    assert tokenizer.encode("<s>ab") == tokenizer.encode("ab")
    assert tokenizer.encode("<s><s>", add_special_tokens=False) == [1, 1]


def test_a_missing_template_is_reported(folder):
    with pytest.raises(SlicewayError, match="no chat template") as refusal:
        render(folder)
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


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_not_for_ever(folder, monkeypatch, template, message):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 1)
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(SlicewayError, match=f"INVALID_ARGUMENT.*{message}"):
        render(folder)


def test_a_request_may_set_a_templates_variables_but_not_the_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} {{ mood }}")
    assert render(folder, chat_template_kwargs={"mood": "{{ 2 }}"}) == "ab {{ 1 + 1 }} {{ 2 }}"
    for name in ("chat_template", "tokenize", "messages"):
        with pytest.raises(SlicewayError, match=f"may not set {name}"):
            render(folder, chat_template_kwargs={name: "{{ 2 }}"})


def test_a_tokenizers_own_code_is_never_run(folder, tmp_path):
    proof = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(proof)!r}, 'w')")
    custom = {"AutoTokenizer": [None, "custom.Custom"]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Custom", auto_map=custom)
    with pytest.raises(CheckpointError, match="needs remote code"):
        load_pretrained(Folder(folder))
    assert not proof.exists()
