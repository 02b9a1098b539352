"""The terms of a score, behind one signature: responses in, a score for each out, the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rlhf_api.outcomes import PhaseError
from rlhf_api.pipeline import classifier_digest_name, function_digest_name
from rlhf_api.rewards import SHARE_OF_STALL_TIMEOUT, RewardSection, RewardTerm
from rlhf_trainer.context import Context
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.models.loading import read_config
from rlhf_trainer.rewards.classifier import Classifier, is_ours
from rlhf_trainer.rewards.completion import Completion as Completion
from rlhf_trainer.rewards.completion import Reward, Score, checked, keywords
from rlhf_trainer.rewards.functions import call_function, load_function
from rlhf_trainer.rewards.guard import guarded
from rlhf_trainer.rewards.matching import match_reward
from rlhf_trainer.rewards.service import Service
from rlhf_trainer.rewards.trained import score_exchanges as score_exchanges
from rlhf_trainer.rewards.trained import trained_reward
from rlhf_trainer.runtime.heartbeat import Cancelled


@dataclass(frozen=True)
class Scores:
    totals: Tensor  # [responses] the weighted sum
    means: dict[str, float]  # of each term, before its weight, over the responses that it applies to
    dense: Tensor | None = None  # [tokens] the part of the totals that was given token by token


class Rewards:
    def __init__(self, context: Context, codec: ChatTokenizer, section: RewardSection = "ppo") -> None:
        self._context, self._section, self._terms = context, section, context.spec.rewards(section)
        self._trained = cache(lambda folder: trained_reward(context, folder, codec))
        self._rewards = [self._build(index, term) for index, term in enumerate(self._terms)]

    def score(self, completions: Sequence[Completion]) -> Scores:
        lengths = [len(item.exchange.response) for item in completions]
        totals, dense = (torch.zeros(size, dtype=torch.float64) for size in (len(lengths), sum(lengths)))
        means, is_dense = {}, False
        for term, reward in zip(self._terms, self._rewards, strict=True):
            scores = _checked(reward, term.name, completions)
            sums = [sum(score) if isinstance(score, list) else score for score in scores]
            totals += term.weight * torch.tensor([score or 0.0 for score in sums], dtype=torch.float64)
            if applied := [score for score in sums if score is not None]:
                means[term.name] = fmean(applied)
            for tokens, score in zip(dense.split(lengths), scores, strict=True):
                if isinstance(score, list):
                    tokens += term.weight * torch.tensor(score, dtype=torch.float64)
                    is_dense = True
        return Scores(totals, means, dense if is_dense else None)

    def _build(self, index: int, term: RewardTerm) -> Reward:
        context, field = self._context, f"spec.{self._section}.rewards[{index}]"
        beat, stall = context.ranks.heartbeat.beat, context.spec.stall_timeout_seconds
        patience = stall * SHARE_OF_STALL_TIMEOUT
        if term.phase:
            return self._trained(context.model_of(term.phase))
        if term.model:
            folder = context.input(classifier_digest_name(index, self._section))
            if is_ours(read_config(folder)):
                return self._trained(folder)
            return self._by_shares(_classifier_reward(context, folder, term, field), term)
        if term.url:
            return self._by_shares(Service(term, field, patience, beat), term)
        code = match_reward(term.match) if term.match else self._function(index, term)
        search_seconds = (stall - patience) / 2
        return self._by_shares(guarded(code, term.name, term.timeout_seconds or patience, search_seconds, beat), term)

    def _function(self, index: int, term: RewardTerm) -> Reward:
        field = function_digest_name(index, self._section)
        function = load_function(self._context.input(field), term.function or "", field)
        return lambda share: call_function(function, term.name, keywords(share))

    def _by_shares(self, reward: Reward, term: RewardTerm) -> Reward:
        """Each rank scores its share. A failure on any is raised on all."""

        def attempt(share: Sequence[Completion]) -> Sequence[Any]:
            try:
                return _checked(reward, term.name, share)
            except (PhaseError, Cancelled) as failure:
                return [failure] * len(share)

        def score(completions: Sequence[Completion]) -> list[Any]:
            scores = self._context.ranks.map_shares(attempt, completions)
            if failure := next((score for score in scores if isinstance(score, Exception)), None):
                raise failure
            return scores

        return score


def _checked(reward: Reward, name: str, completions: Sequence[Completion]) -> list[Score]:
    return [checked(score, name, item) for score, item in zip(reward(completions), completions, strict=True)]


def _classifier_reward(context: Context, folder: Path, term: RewardTerm, field: str) -> Reward:
    classifier = Classifier(folder, term, field, context.placement.dtype, context.compute.micro_batch_tokens)
    score, device = partial(classifier.score, beat=context.ranks.heartbeat.beat), context.ranks.device
    if "frozen" not in context.compute.offload:
        classifier.model.to(device)
        return score

    def visit_device(share: Sequence[Completion]) -> list[float]:
        classifier.model.to(device)
        scores = score(share)
        classifier.model.cpu()
        return scores

    return visit_device
