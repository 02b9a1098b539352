"""Templates, truncation and end tokens."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from rlhf_api.data import Data
from rlhf_api.outcomes import InvalidSpec
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %} {{ message.content }} <turn>{% endfor %}"
    "{% if add_generation_prompt %} so{% endif %}"
)


@pytest.fixture
def codec(tmp_path):
    def build(tokenizer=None, **settings):
        tiny.build_tokenizer(**tokenizer or {}).save_pretrained(tmp_path)
        return ChatTokenizer(tmp_path, Data.model_validate({"sources": [{"path": "-"}], **settings}))

    return build


def words(codec, tokens):
    return " ".join(codec.tokenizer.convert_ids_to_tokens(tokens))


@pytest.mark.parametrize("tokenizer", [{"pad_token": "<eos>"}, {}], ids=["pad is EOS", "no pad"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("good film", "good film <eos>"),
        ("good film <eos>", "good film <eos>"),
        ("good film <eos>\n<eos>\n", "good film <eos>"),
        ("", "<eos>"),
        ("a good film", "a good film"),
        ("a very good film", "a very good"),
    ],
)
def test_a_whole_answer_ends_in_one_eos_and_a_cut_one_in_none(codec, tokenizer, text, expected):
    built = codec(tokenizer, maxResponseTokens=3)
    assert words(built, built.response(text)) == expected


@pytest.mark.parametrize(
    ("tokenizer", "settings", "text", "expected"),
    [
        pytest.param({}, {}, "the film", "the film", id="plain"),
        pytest.param({}, {}, "", "<bos>", id="empty"),
        pytest.param({"adds_bos": True}, {}, "the film", "<bos> the film", id="bos"),
        pytest.param({"adds_bos": True}, {}, "<bos> the film", "<bos> the film", id="bos in the text"),
        pytest.param({"adds_bos": True}, {"maxPromptTokens": 3}, "a good film", "<bos> good film", id="cut"),
        pytest.param({}, {"systemPrompt": "kind"}, "film", "kind film", id="plain system prompt"),
        pytest.param({"adds_bos": True, "chat_template": TEMPLATE}, {}, "film", "<bos> film <turn> so", id="one bos"),
        pytest.param(
            {},
            {"chatTemplate": TEMPLATE, "systemPrompt": "kind", "maxPromptTokens": 7},
            "a very good film",
            "<bos> kind <turn> good film <turn> so",
            id="the frame survives the cut",
        ),
    ],
)
def test_prompts(codec, tokenizer, settings, text, expected):
    built = codec(tokenizer, **settings)
    tokens, was_cut = built.prompt(text)
    assert (words(built, tokens), was_cut) == (expected, "maxPromptTokens" in settings)


def test_an_answer_ends_as_the_template_ends_a_turn(codec):
    built = codec(chatTemplate=TEMPLATE)
    assert words(built, built.response("good")) == "good <turn>"
    assert words(built, built.stop_tokens) == "<turn> <eos>"


def test_a_frame_that_leaves_no_room_is_refused(codec):
    with pytest.raises(InvalidSpec, match=r"maxPromptTokens is 3, but .* take 3 tokens"):
        codec(chatTemplate=TEMPLATE, maxPromptTokens=3).prompt("the film")


def test_a_broken_template_is_refused(codec):
    with pytest.raises(InvalidSpec, match=r"spec\.data\.chatTemplate"):
        codec(chatTemplate="{% for %}")


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(codec):
    built = codec(chatTemplate="{{ 'good' if strftime_now('%F') == '2026-01-01' else 'bad' }}")
    assert words(built, built.prompt("film")[0]) == "good"


def test_a_cut_never_leaves_half_a_character(tmp_path):
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(tmp_path)
    built = ChatTokenizer(tmp_path, Data.model_validate({"sources": [{"path": "-"}], "maxPromptTokens": 10}))
    assert built.tokenizer.decode(built.prompt("请认真回答")[0]) == "真回答"
