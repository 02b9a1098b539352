"""Decoding with pages samples what plain transformers does, however pages are shared, and however few there are.

A stand-in takes the place of FlashAttention. test_gpu.py uses the real one.
"""

import gc
import logging
import shutil
import weakref

import numpy as np
import pytest
import torch

import naive
import stand_in_kernels
import tiny
from fast_path_cases import CountingCapture, assert_sampled_naively, warnings_in
from rlhf_api.logs import configure_logging
from rlhf_api.training import Lora
from rlhf_trainer.models.loading import load_language_model, load_policy
from rlhf_trainer.rollout import cache, engine
from rlhf_trainer.rollout.cache import KeptPrefix
from rlhf_trainer.rollout.decoders import CachedDecoder
from rlhf_trainer.rollout.engine import RolloutEngine
from rlhf_trainer.rollout.generator import Request
from rlhf_trainer.rollout.paged import checks, cpu_kernels, fused, setup
from rlhf_trainer.rollout.paged.decoder import PagedDecoder
from rlhf_trainer.rollout.paged.fused import merged_weight
from rlhf_trainer.rollout.paged.kernels import FlashKernels, Kernels

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="a CPU's kernels for pages need gcc")


def words(seed, count):
    return np.random.default_rng(seed).integers(4, 20, count).tolist()


SYSTEM = words(0, 33)
# Twins, prompts with a common start, and prompts that end on a page's edge or are the start of another.
PROMPTS = [
    *([SYSTEM + words(1, 3)] * 3),
    SYSTEM + words(2, 17),
    SYSTEM[:32],
    SYSTEM[:32],
    SYSTEM[:16],
    [7],
    words(3, 15),
]
DRAWS = np.random.default_rng(4).random((len(PROMPTS), 20))


class SmallPages(FlashKernels):
    page_tokens = 16


@pytest.fixture(autouse=True)
def _quiet_and_logged(capsys):
    torch.set_num_threads(1)  # more threads only slow a tiny model down
    configure_logging("test")


def assert_naive(folder, responses, stops=()):
    assert_sampled_naively(folder, responses, PROMPTS, DRAWS, stops)


def count_reads(model):
    """Returns a list that gains the number of tokens of each pass."""
    read = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    return read


@torch.no_grad()
def finish(batch, generations):
    for generation in generations:
        batch.add(generation)
    while batch:
        batch.step()
    return generations


@pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["cpu", "as on a GPU"])
@pytest.mark.parametrize("family", tiny.PACKED_FAMILIES)
def test_every_family_samples_as_transformers_does(tmp_path, family, as_on_a_gpu, monkeypatch, capsys):
    monkeypatch.setitem(cache.MAX_SLOTS, "cpu", 6)
    folder, capture = tiny.write_model(tmp_path, family, pad_token_id=2), CountingCapture(stand_in_kernels.capture)
    options = {"capture": capture, "kernels": SmallPages(stand_in_kernels.paged_varlen_attn)} if as_on_a_gpu else {}
    rollouts = RolloutEngine(load_language_model(folder, torch.float32), [5], 40, **options)
    assert_naive(folder, rollouts.sample(PROMPTS, DRAWS, 1.0), stops=[5])
    if as_on_a_gpu and family == "gemma2":
        (warning,) = warnings_in(capsys.readouterr().out)
        assert warning.startswith("The paged KV cache is off") and "cannot cap attention scores" in warning
    else:
        assert warnings_in(capsys.readouterr().out) == []
        assert rollouts._paging.fuses == (family in fused.FUSED_FAMILIES)
    assert bool(capture.replays) == as_on_a_gpu


def test_what_prompts_have_in_common_is_read_once_and_stored_once(base):
    model = load_language_model(base / "model", torch.float32)
    batch, read = RolloutEngine(model, [], 512).new_batch(len(PROMPTS), 80), count_reads(model)
    decoder, pool = batch._decoder, batch._decoder.pool
    with torch.no_grad():
        decoder.admit(PROMPTS)
    # A prompt that ends on a page's edge reads that page again, for its last token's logits.
    assert sum(read) == 36 + (50 - 32) + 16 + 16 + 1 + 15
    assert pool.size - pool.free == (2 + 3) + 2 + 1 + 1 + 1 + 1
    decoder.keep([])
    assert pool.free == pool.size


@pytest.mark.parametrize("pages", [5, 7, 12])
def test_rows_that_outgrow_the_pool_start_over_and_lose_no_token(base, pages, monkeypatch):
    folder, leaving, overflowing = base / "model", [], PagedDecoder.overflowing_row
    prompts, draws = [[7], [8, 9], [7], words(1, 5)], np.random.default_rng(0).random((4, 60))
    model, pool = load_language_model(folder, torch.float32), setup.PagePool
    monkeypatch.setattr(setup, "PagePool", lambda _, page_tokens: pool(1 + pages, page_tokens))
    monkeypatch.setattr(PagedDecoder, "overflowing_row", lambda self: leaving.append(overflowing(self)) or leaving[-1])
    assert_sampled_naively(folder, RolloutEngine(model, [], 64).sample(prompts, draws, 1.0), prompts, draws, [])
    assert any(row is not None for row in leaving)


@pytest.mark.parametrize("seed", range(6))
def test_episodes_that_fork_in_a_small_pool_read_only_their_own_tokens(base, seed, monkeypatch):
    random, pool = np.random.default_rng(seed), setup.PagePool
    monkeypatch.setattr(setup, "PagePool", lambda _, page_tokens: pool(10 + 4 * seed, page_tokens))
    batch = RolloutEngine(load_language_model(base / "model", torch.float32), [], 50).new_batch(5, 128)
    plain, texts, prefixes = naive.load_language_model(base / "model"), [SYSTEM] * 7, [KeptPrefix() for _ in range(7)]
    for turn in range(4):
        texts = [text[: random.integers(10, 2 * len(text))][:80] + words(turn, random.integers(9)) for text in texts]
        counts = random.integers(1, 36, len(texts))
        asked = [Request(texts[at], (turn, at), 1.0, counts[at], prefixes[at]) for at in range(len(texts))]
        taken = finish(batch, [request.generation() for request in asked])
        for text, generation in zip(texts, taken, strict=True):
            expected = naive.logprobs(plain, text, generation.response.tokens).tolist()
            assert generation.response.logprobs == pytest.approx(expected, abs=1e-4)
        texts = [generation.text for generation in taken]
    del prefixes, asked, taken, generation
    finish(batch, [Request([5], (0,), 1.0, 1).generation()])
    assert batch._decoder.pool.free == batch._decoder.pool.size


def test_the_pool_takes_most_of_the_free_memory_and_goes_with_the_rollout(base, monkeypatch):
    free, model = 4_000_000, load_language_model(base / "model", torch.float32)
    monkeypatch.setattr(engine, "unreserved_bytes", lambda _: free)
    gc.disable()
    try:
        batch = RolloutEngine(model, [], 64).new_batch(200, 128)
        layers = [weakref.ref(stored) for stored in batch._decoder._passes.cache.layers.values()]
        assert 0.7 * free < sum(stored().nbytes for stored in layers) < 0.9 * free
        assert batch.slots == 200 > free / (128 * cache.token_bytes(model))
        del batch
        assert not any(stored() is not None for stored in layers)
    finally:
        gc.enable()


@pytest.mark.parametrize("free", [None, 10**8], ids=["beside the weights", "merged"])
def test_adapters_count_and_so_do_their_new_versions(tmp_path, free, monkeypatch):
    monkeypatch.setattr(engine, "unreserved_bytes", lambda _: free)
    merges = []
    monkeypatch.setattr(fused, "merged_weight", lambda *given: merges.append(1) or merged_weight(*given))
    folder = tiny.write_model(tmp_path, "qwen2")
    model = load_policy(folder, torch.float32, Lora(rank=2, alpha=6)).model.requires_grad_(False)
    batch, waiting = RolloutEngine(model, [], 64).new_batch(2, 64), []
    for _ in range(2):
        plain = naive.load_language_model(folder).requires_grad_(False)
        for name, layer in model.named_modules():
            if hasattr(layer, "lora_B"):
                change = layer.lora_B["default"].weight.normal_(std=0.1) @ layer.lora_A["default"].weight
                plain.get_submodule(name).weight += 3 * change
        batch.weights_have_changed()
        # An episode that waits for its tool still holds pages from the version before.
        waiting += finish(batch, [Request(SYSTEM, (0,), 1.0, 5, KeptPrefix()).generation()])
        response = waiting[-1].response
        assert response.logprobs == pytest.approx(naive.logprobs(plain, SYSTEM, response.tokens).tolist(), abs=1e-4)
    assert bool(merges) == bool(free)


def test_merging_in_bf16_keeps_a_change_that_is_smaller_than_the_rounding():
    torch.manual_seed(0)
    weight, down, up = (1 + torch.rand(512, 512)).bfloat16(), torch.randn(1, 512), 5e-4 * torch.randn(512, 1)
    change = up @ down

    def kept(merged):
        return float(((merged.float() - weight) * change).sum() / change.square().sum())

    assert kept((weight + change).bfloat16()) < 0.1
    assert kept(merged_weight(weight, down, up)) == pytest.approx(1, abs=0.03)
    assert torch.equal(merged_weight(weight, down, 0 * up), weight)


def to_the_nearest(weight, down, up):
    return (weight + up @ down).to(weight.dtype)


def with_an_outlier(weight, down, up):
    return merged_weight(weight, down, up).index_put_((torch.tensor(0),) * 2, weight[0, 0] + 0.1)


@pytest.mark.parametrize(
    ("merge", "is_sound"), [(merged_weight, True), (to_the_nearest, False), (with_an_outlier, False)]
)
def test_faulty_merging_is_turned_off(base, monkeypatch, capsys, merge, is_sound):
    monkeypatch.setattr(engine, "unreserved_bytes", lambda _: 10**8)
    monkeypatch.setattr(checks, "merged_weight", merge)
    merges = []
    monkeypatch.setattr(fused, "merged_weight", lambda *given: merges.append(1) or merged_weight(*given))
    model = load_policy(base / "model", torch.bfloat16, Lora(rank=2)).model.requires_grad_(False)
    RolloutEngine(model, [], 64).sample(PROMPTS, DRAWS, 1.0)
    assert bool(merges) == is_sound
    warned = [line.startswith("LoRA is not merged") for line in warnings_in(capsys.readouterr().out)]
    assert warned == ([] if is_sound else [True])


def without_table(*arguments, block_table, **options):
    return stand_in_kernels.paged_varlen_attn(*arguments, block_table=block_table.sort().values, **options)


def of_torch_2_11(query, key, value, *bounds, return_aux, scale, window_size):
    raise AssertionError("it has no page table, so Python refuses the call")


class WithoutRotation(Kernels):
    def rotate(self, states, cosines, sines):
        return states


@pytest.mark.parametrize(
    ("kernels", "warning"),
    [
        (SmallPages(without_table), "The paged KV cache is off"),
        (SmallPages(of_torch_2_11), "The paged KV cache is off"),
        (WithoutRotation(), "Fused layers are off"),
    ],
)
def test_a_faulty_kernel_is_turned_off(base, kernels, warning, capsys):
    rollouts = RolloutEngine(load_language_model(base / "model", torch.float32), [], 64, kernels=kernels)
    assert_naive(base / "model", rollouts.sample(PROMPTS, DRAWS, 1.0))
    assert [line.startswith(warning) for line in warnings_in(capsys.readouterr().out)] == [True]


def test_without_a_compiler_each_response_gets_a_slot(base, monkeypatch, caplog):
    monkeypatch.setattr(cpu_kernels, "_compiled", cpu_kernels._compiled.__wrapped__)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cpu_kernels.logger, "handlers", [caplog.handler])
    rollouts = RolloutEngine(load_language_model(base / "model", torch.float32), [], 64)
    with caplog.at_level(logging.INFO):
        assert isinstance(rollouts.new_batch(1, 8)._decoder, CachedDecoder)
    assert "need gcc" in caplog.text
    assert_naive(base / "model", rollouts.sample(PROMPTS, DRAWS, 1.0))
