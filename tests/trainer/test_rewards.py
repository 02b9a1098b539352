"""Each kind of reward, and each way in which one can fail."""

import json
import threading
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

import harness
import recording
import tiny
from rlhf_api.outcomes import Hung, InvalidData, InvalidSpec, Outcome, Unreachable
from rlhf_api.rewards import Match, RewardTerm
from rlhf_trainer.batch import Exchange
from rlhf_trainer.rewards import service
from rlhf_trainer.rewards.classifier import Classifier
from rlhf_trainer.rewards.completion import Completion
from rlhf_trainer.rewards.guard import guarded
from rlhf_trainer.rewards.matching import match_reward
from rlhf_trainer.runtime.heartbeat import Cancelled
from servers import http_server


def completion(text, prompt="the film", **columns):
    return Completion(Exchange([1], [2, 0]), prompt, text, True, columns)


def with_rewards(base, *terms, name="job", **fields):
    spec = {"phases": ["ppo"], "ppo": {"maxSteps": 1, "rewards": list(terms)}}
    return harness.prepare(base, name, **harness.merged(spec, fields))


@pytest.mark.parametrize(
    ("response", "column", "expected"),
    [
        ("so #### 1,000", "10 x 100\n#### 1000", 1),
        ("#### $1000.00.", "#### 1,000", 1),
        ("#### 1/2", 0.5, 1),
        ("#### -3\nno:\n#### 3", "3", 1),
        ("####  New  York.", "new york", 1),
        ("#### 0", 0, 1),
        ("#### 1,00", "100", 0),
        ("#### -3", "3", 0),
        ("#### 10000000000000000001", "10000000000000000000", 0),
        ("#### 1e999999999", "1", 0),
        ("#### 1/0", "1", 0),
        ("1000", "#### 1000", 0),
        ("#### 7", None, None),
    ],
)
def test_match(response, column, expected):
    assert match_reward(Match(column="answer", pattern="#### (.+)"))([completion(response, Answer=column)]) == [
        expected
    ]


@pytest.mark.parametrize(
    ("column", "right", "wrong"), [(18.0, "18", "0"), ("1,000", "1000", "000"), (1e-5, "0.00001", "05")]
)
def test_a_bare_number_is_the_answer_whatever_the_pattern(column, right, wrong):
    reward = match_reward(Match(column="answer", pattern=r"\d+(?:\.\d\d+)?"))
    assert reward([completion(text, answer=None, Answer=column) for text in (right, wrong)]) == [1, 0]


def write_classifier(folder, family="distilbert", labels=("bad", "good"), **tokenizer_options):
    tokenizer = tiny.build_tokenizer(tiny.WORDS[::-1], adds_bos=True, **{"pad_token": "<turn>"} | tokenizer_options)
    shape = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 8}
    shape = tiny.FAMILIES.get(family, shape) | {"initializer_range": 0.4, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), id2label=dict(enumerate(labels)), **shape)
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


CHAT = "{% for message in messages %}{{ message.content }} <eos> {% endfor %}"


@pytest.mark.parametrize(
    ("family", "options", "reads", "seen"),
    [
        ("distilbert", {}, "exchange", ["<bos> the film good", "<bos> film very very very very very bad"]),
        ("distilbert", {"model_max_length": 3}, "response", ["<bos> good", "<bos> very bad"]),
        (
            "llama",
            {"chat_template": CHAT, "pad_token": None},
            "exchange",
            ["the film <eos> good <eos>", "the film <eos> very very very very very bad <eos>"],
        ),
    ],
    ids=["its positions", "its tokenizer's limit", "its template"],
)
def test_a_classifier_reads_text_its_own_way(tmp_path, family, options, reads, seen):
    model, tokenizer = write_classifier(tmp_path, family, ["score"], **options)
    classifier = Classifier(tmp_path, RewardTerm(name="c", model="m", input=reads), "f", torch.float32, 8192)
    scores = classifier.score([completion(" good"), completion(" very" * 5 + " bad")], lambda: None)
    expected = [model(torch.tensor([tokenizer.convert_tokens_to_ids(text.split())])).logits.item() for text in seen]
    assert scores == pytest.approx(expected, abs=1e-5)


def test_all_kinds_add_up_with_their_weights(base):
    write_classifier(base / "judge")
    earlier = harness.train(base, "earlier", phases=["reward"], reward={"pooling": "mean"}, data={"shareRows": True})
    tiny.write_rows(
        base / "prompts.jsonl", (row | {"answer": "good"} for row in harness.read_lines(base / "pairs.jsonl"))
    )

    def judge(request):
        return 200, {"rewards": [[0.5] * len(ids) for ids in json.loads(request.body)["completion_ids"]]}

    with http_server(judge) as url:
        terms = [
            {"name": "phase", "phase": "reward"},
            {"name": "finished", "model": str(earlier.folder("reward").model), "weight": -1},
            {"name": "liked", "model": "judge", "label": "GOOD", "input": "response", "weight": 2},
            {"name": "served", "url": url, "batchSize": 3, "weight": 0.1},
            {"name": "right", "match": {"column": "answer", "pattern": "good|bad"}, "weight": 5},
            recording.write_reward(base, expression="None"),
        ]
        data = {"sources": [{"path": "prompts.jsonl"}], "shareRows": True}
        run = with_rewards(base, *terms, phases=["reward", "ppo"], reward={"pooling": "mean"}, data=data).train()
    (step,), tokenizer = run.metrics("ppo"), tiny.build_tokenizer()
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for _, ids in recording.rollouts(base)[1]]
    classify = pipeline("text-classification", str(base / "judge"), top_k=None, device="cpu")
    liked = [
        next(row["score"] for row in classify(" ".join(text.split()[-7:]))[0] if row["label"] == "good")
        for text in texts
    ]
    right = [[word for word in text.split() if word in ("good", "bad")][-1:] == ["good"] for text in texts]
    assert step["reward/finished"] == step["reward/phase"] != 0
    assert step["reward/liked"] == pytest.approx(sum(liked) / 8, abs=1e-5)
    assert step["reward/right"] == sum(right) / 8
    assert step["reward"] == pytest.approx(
        2 * sum(liked) / 8 + 0.05 * step["response_tokens"] + 5 * sum(right) / 8, abs=1e-5
    )
    assert "reward/recorded" not in step


def test_a_function_gets_messages_where_the_data_had_them(base):
    tiny.write_rows(base / "pairs.jsonl", [{"prompt": [{"role": "user", "content": "a day"}]}])
    (base / "r.py").write_text(
        "import asyncio\nloops = set()\nasync def f(prompts, completions, **_):\n"
        "    loops.add(asyncio.get_running_loop())\n    assert len(loops) == 1\n"
        "    return [len(p[0]['content'] + c[0]['role']) for p, c in zip(prompts, completions)]"
    )
    assert with_rewards(base, {"name": "f", "function": "r.py:f"}, ppo={"maxSteps": 2}).train().metrics("ppo")[1][
        "reward"
    ] == len("a dayassistant")


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        ({"model": "judge"}, InvalidSpec, r"rewards\[0\]: judge has several labels. Set label to one of bad, good"),
        ({"model": "judge", "label": "nice"}, InvalidSpec, "has no label nice"),
        ({"model": "model"}, InvalidSpec, "is a LlamaForCausalLM, which has no trained head"),
        ({"match": {"column": "answer"}}, InvalidData, r"match\.column is answer, .* chosen, rejected"),
        ({"url": "http://127.0.0.1:1", "tokenEnv": "NO_SUCH_TOKEN"}, InvalidSpec, "NO_SUCH_TOKEN is not set"),
    ],
)
def test_prepare_refuses(base, term, error, message):
    write_classifier(base / "judge")
    with pytest.raises(error, match=message):
        with_rewards(base, {"name": "r", **term})


def swallow_everything():
    try:
        time.sleep(60)
    except BaseException:
        return 0


@pytest.mark.parametrize(
    "hang",
    [
        lambda: time.sleep(60),
        lambda: match_reward(Match(column="a", pattern="(a+)+b"))([completion("a" * 60, a="b")]),
        swallow_everything,
        lambda: [swallow_everything() for _ in range(2)],
    ],
    ids=["waiting", "in a regular expression", "under a bare except", "waiting again"],
)
def test_code_that_hangs_is_stopped_and_its_input_named(hang):
    reward = guarded(
        lambda share: [hang() if item.text == "bad" else 1 for item in share], "slow", 0.3, 9, lambda: None
    )
    with pytest.raises(Hung, match=r"reward slow gave no answer within 0\.3 s .* for the response 'bad' to the prompt"):
        reward([completion("fine"), completion("bad"), completion("good")])


def test_a_function_that_needs_whole_groups_has_no_one_response_blamed():
    def reward(share):
        raise InvalidData("It raised " + ("KeyError" if len(share) > 1 else "ValueError"))

    with pytest.raises(InvalidData, match="KeyError, for 2 responses, of which the first"):
        guarded(reward, "grouped", 9, 9, lambda: None)([completion("a"), completion("b")])


def test_a_failure_on_one_rank_stops_both_and_loses_no_step(base):
    (base / "r.py").write_text(
        "import os\ncalls = []\ndef f(prompts, **_):\n    calls.append(prompts)\n"
        "    if len(calls) > 2 and os.environ['RANK'] == '1' and calls[2][2] in prompts:\n"
        f"        open({str(base / 'culprit')!r}, 'w').write(calls[2][2])\n        raise KeyError('no')\n"
        "    return [0] * len(prompts)\n"
    )
    run = with_rewards(base, {"name": "picky", "function": "r.py:f"}, ppo={"maxSteps": 5}, data={"evalFraction": 0})
    report = run.launch("ppo", processes=2).finish()
    assert report.outcome == Outcome.INVALID_DATA
    assert report.message.startswith("The reward picky raised KeyError: 'no' (line 7), for the response ")
    assert report.message.endswith(f"to the prompt {(base / 'culprit').read_text()!r}.")
    assert (run.folder("ppo").checkpoint_steps(), run.result("ppo")) == ([2], None)
    assert "The reward picky raised" in run.prepared.run.report.read_text()


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.setattr(service, "BACKOFF_SECONDS", 0.0)

    def ask(answer, count=1, patience=60, go_on=True, **settings):
        with http_server(answer) as url:
            term = RewardTerm.model_validate({"name": "judge", "url": f"{url}/score?key=hidden", **settings})
            return service.Service(term, "f", patience, lambda: go_on)([completion(str(n), id=n) for n in range(count)])

    return ask


def test_a_url_gets_batches_at_once_with_the_token(ask, monkeypatch):
    monkeypatch.setenv("JUDGE", "secret-token")
    together, seen = threading.Barrier(3, timeout=20), []

    def answer(request):
        seen.append((request.headers["Authorization"], body := json.loads(request.body)))
        together.wait()
        return 200, {"rewards": body["id"]}

    assert ask(answer, 5, batchSize=2, tokenEnv="JUDGE") == [0, 1, 2, 3, 4]
    last = {"prompts": ["the film"], "completions": ["4"], "completion_ids": [[2, 0]], "id": [4]}
    assert ("Bearer secret-token", last) in seen


def test_a_url_is_asked_again_no_sooner_than_it_says(ask):
    answers, times = (
        [(503, b""), (429, b"", {"Retry-After": 0.5}), (200, b"{", {"Content-Length": 9}), (200, {"rewards": [7]})],
        [],
    )
    assert ask(lambda _: times.append(time.monotonic()) or answers.pop(0)) == [7]
    assert times[2] - times[1] >= 0.5


@pytest.mark.parametrize(
    ("answer", "error", "requests", "message"),
    [
        ((500, b"overloaded"), Unreachable, 3, r"answered 500 \('overloaded'\), after 2 retries"),
        (None, Unreachable, 3, r"gave no answer within 0\.5 s, after 2 retries"),
        ((401, b"Cannot POST /score?key=hidden"), InvalidData, 1, "answered 401 .*check tokenEnv"),
        ((307, b"", {"Location": "/elsewhere"}), InvalidData, 1, "answered 307"),
        ((200, {"rewards": [1, 2]}), InvalidData, 1, "with 1 entries, but answered"),
        ((200, b"<html>"), InvalidData, 1, "but answered '<html>'"),
    ],
)
def test_a_url_that_fails_is_never_read_as_zero(ask, answer, error, requests, message):
    seen = []

    def serve(request):
        seen.append(request.path)
        return answer or time.sleep(1) or (200, {"rewards": [0]})

    with pytest.raises(
        error, match=rf"^The reward judge \(.*/score\) .*{message}.* for the response '0' to the prompt"
    ) as caught:
        ask(serve, retries=2, timeoutSeconds=5 if answer else 0.5)
    assert len(seen) == requests
    assert "hidden" not in str(caught.value)


def test_a_url_outlasts_neither_the_watchdog_nor_a_request_to_stop(ask):
    with pytest.raises(Cancelled):
        ask(lambda _: (429, b"", {"Retry-After": 2}), go_on=False, retries=1)
    with pytest.raises(Unreachable, match=r"had not scored all within 0\.1 s"):
        ask(lambda _: time.sleep(1) or (200, {"rewards": [0]}), patience=0.1)
