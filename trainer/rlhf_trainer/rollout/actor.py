"""Sampling over all ranks, and a policy that both learns and samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhf_trainer.batch import Exchange
from rlhf_trainer.context import Context
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.engine.learner import Learner
from rlhf_trainer.models.networks import Policy
from rlhf_trainer.rollout.engine import RolloutEngine
from rlhf_trainer.schedule import Stream, random_stream


class Sampler:
    def __init__(self, model: Any, codec: ChatTokenizer, context: Context) -> None:
        self._engine = RolloutEngine(model, codec.stop_tokens, context.compute.micro_batch_tokens)
        self._spec, self._ranks = context.spec, context.ranks

    def sample(
        self, prompts: Sequence[list[int]], temperature: float, stream: Stream, step: int, first_index: int = 0
    ) -> list[Exchange]:
        """Each rank samples its share; all get every response, and the same ones however many ranks there are."""
        seed, limit = self._spec.seed, self._spec.data.max_response_tokens

        def sample_share(indices: Sequence[int]) -> list[list[int]]:
            draws = [random_stream(seed, stream, step, first_index + index).random(limit) for index in indices]
            share = [prompts[index] for index in indices]
            sampled = self._engine.sample(share, np.stack(draws), temperature, self._ranks.heartbeat.beat)
            return [response.tokens for response in sampled]

        responses = self._ranks.map_shares(sample_share, range(len(prompts)))
        self._ranks.abandon_if_stopping()
        return [Exchange(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]


class Actor(Learner):
    def __init__(self, policy: Policy, codec: ChatTokenizer, context: Context) -> None:
        self.policy = policy.to(context.ranks.device)
        self._sampler = Sampler(policy.unhooked_model(), codec, context)
        super().__init__(policy, context.placement, context.settings)

    def sample(
        self, prompts: Sequence[list[int]], temperature: float, stream: Stream, step: int, first_index: int = 0
    ) -> list[Exchange]:
        with self.weights.gathered():
            return self._sampler.sample(prompts, temperature, stream, step, first_index)
