"""What the SDK refuses before it sends anything."""

import pytest

from sliceway import Client, SlicewayError

HALF = "An emoji, cut: \ud83d"


@pytest.fixture
def client():
    with Client("127.0.0.1:1") as client:
        yield client


@pytest.mark.parametrize(
    "prompts", [["a", "b"], ("a",), [[1, 2], [3]], [[{"role": "user", "content": "a"}]]]
)
def test_several_prompts_are_told_to_come_in_several_calls(client, prompts):
    for method in (client.generate, client.stream, client.tokenize):
        with pytest.raises(SlicewayError, match=r"takes one prompt.*make a call for each"):
            method(prompts)


def test_a_chat_given_as_text_is_shown_the_right_shape(client):
    with pytest.raises(SlicewayError, match=r"expected a list like \[\{'role'.*not str"):
        client.chat("Hi")


@pytest.mark.parametrize(
    ("prompt", "options", "blamed"),
    [
        (HALF, {}, "prompt"),
        ([{"role": "user", "content": HALF}], {}, "messages"),
        ("Hi", {"stop": [HALF]}, "stop"),
        ("Hi", {"json_schema": {"const": HALF}}, "json_schema"),
    ],
    ids=range(4),
)
def test_a_lone_surrogate_is_named_with_its_cure(client, prompt, options, blamed):
    with pytest.raises(SlicewayError, match=rf"{blamed}: .*lone surrogate \\ud83d.*remove it"):
        client.generate(prompt, **options)
