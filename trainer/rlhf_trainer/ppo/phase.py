"""PPO, GRPO and RLOO: each step collects experience with the current policy, then learns from it."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from rlhf_api.pipeline import PRETRAIN_DATA
from rlhf_api.runs import Sample
from rlhf_trainer.advantages import score_scale, shape_scores, token_rewards
from rlhf_trainer.batch import Exchange
from rlhf_trainer.checkpoints.state import Stateful
from rlhf_trainer.context import Context
from rlhf_trainer.data.conversation import shown
from rlhf_trainer.data.tables import Table
from rlhf_trainer.loop import SAMPLE_COUNT, Evaluation, StepResult
from rlhf_trainer.models.card import model_card
from rlhf_trainer.models.saving import save_model
from rlhf_trainer.ppo.collect import KeptPasses, Rollout, can_keep_passes, score_rollout, with_critic
from rlhf_trainer.ppo.controls import BestWeights, KlController, MovingAverage, RunningMoments, find_breach
from rlhf_trainer.ppo.estimators import ESTIMATORS
from rlhf_trainer.ppo.models import load_models
from rlhf_trainer.ppo.update import Experience, StepSettings, build_experience, mini_batches, update
from rlhf_trainer.schedule import RowOrder, Stream, clip_range_at, learning_rate_factor, ppo_steps, temperature_at
from rlhf_trainer.storage.fence import Fence

# Sampling is slow, so an evaluation answers no more held-out prompts than this.
MAX_EVAL_PROMPTS = 256


class PpoPhase:
    def __init__(self, context: Context) -> None:
        self._context, self._ppo = context, context.spec.ppo
        ppo, seed = self._ppo, context.spec.seed
        self._prompts, self._held_out = context.tables()
        self._order = RowOrder(len(self._prompts), ppo.batch_size // ppo.samples_per_prompt, seed)
        self._mini_batch_size = ppo.mini_batch_size or ppo.batch_size
        self.total_steps = ppo_steps(ppo, len(self._prompts))
        self._documents = Table(context.input(PRETRAIN_DATA), "train") if ppo.pretrain_coefficient else None

        self._models = load_models(context)
        self._weights = self._models.actor.weights
        self._kl, self._moments = KlController(ppo.kl), RunningMoments()
        self._best = BestWeights(self._weights.owned())
        self._average = MovingAverage(self._weights.owned(), ppo.ema_decay) if ppo.ema_decay else None
        states: dict[str, Stateful | None] = {
            "actor": self._models.actor.state,
            "critic": self._models.critic.state if self._models.critic else None,
            "kl": self._kl,
            "scores": self._moments,
            "best": self._best,
            "ema": self._average,
        }
        self.states = {name: state for name, state in states.items() if state}

    def step(self, step: int) -> StepResult:
        ppo, models = self._ppo, self._models
        settings = StepSettings(
            temperature=temperature_at(ppo, step),
            clip_range=clip_range_at(ppo, step, self.total_steps),
            trains_actor=step > ppo.critic.warmup_steps,
            kl_in_loss=self._kl.coefficient if ppo.kl_is_in_loss else 0.0,
            longest_response=self._context.spec.data.max_response_tokens,
        )
        rows = [row for row in self._order.batch(step) for _ in range(ppo.samples_per_prompt)]
        started = time.perf_counter()
        prompts = [self._prompts.segments(row)[0] for row in rows]
        exchanges = models.actor.sample(prompts, settings.temperature, Stream.ROLLOUT, step)
        sampled, tokens = time.perf_counter(), sum(exchange.size for exchange in exchanges)

        keep = can_keep_passes(models, exchanges, self._mini_batch_size)
        rollout = self._score(exchanges, self._prompts, rows, settings.temperature, keep and settings.trains_actor)
        metrics = rollout.metrics()
        if breach := find_breach(ppo.guards, metrics.get("kl", 0.0), metrics["entropy"]):
            return StepResult(metrics, tokens, breach)
        self._best.offer(self._weights.local(), metrics["reward"], steps=step - 1)
        rollout = with_critic(models, rollout, self._mini_batch_size, keep)
        rewards = self._token_rewards(rollout, self._kl.coefficient - settings.kl_in_loss)
        estimate = ESTIMATORS[ppo.advantage](rollout, rewards, ppo)
        scored = time.perf_counter()

        metrics |= self._set_learning_rates(step)
        metrics |= self._learn(build_experience(rollout, estimate), step, settings, rollout.kept)
        metrics |= {
            **estimate.metrics,
            "kl_coefficient": self._kl.coefficient,
            "temperature": settings.temperature,
            "clip_range": settings.clip_range,
            "rollout_seconds": sampled - started,
            "score_seconds": scored - sampled,
            "update_seconds": time.perf_counter() - scored,
        }
        self._kl.update(metrics.get("kl", 0.0), len(exchanges))
        broken = not self._weights.are_finite()
        return StepResult(metrics, tokens, "the weights are not finite; try a lower learningRate" if broken else None)

    def evaluate(self, step: int) -> Evaluation:
        if not (rows := self._held_out.distinct_prompts(MAX_EVAL_PROMPTS)):
            return Evaluation({})
        temperature, size = temperature_at(self._ppo, max(step, 1)), self._ppo.batch_size
        prompts = [self._held_out.segments(row)[0] for row in rows]
        exchanges: list[Exchange] = []
        # The same random numbers each time, so that only the policy differs between evaluations.
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            exchanges += self._models.actor.sample(batch, temperature, Stream.EVALUATION, 0, first_index=start)
        rollout = self._score(exchanges, self._held_out, rows, temperature)
        metrics = rollout.metrics()
        samples = [
            Sample(step=step, prompt=shown(completion.prompt), response=completion.text, reward=score)
            for completion, score in zip(
                rollout.completions[:SAMPLE_COUNT], rollout.scores.totals.tolist(), strict=False
            )
        ]
        breach = find_breach(self._ppo.guards, metrics.get("kl", 0.0), metrics["entropy"])
        figures = {f"eval_{name}": metrics[name] for name in ("reward", "kl", "response_tokens") if name in metrics}
        return Evaluation(figures, samples, breach and f"on held-out prompts {breach}")

    def save(self, metrics: dict[str, float], fence: Fence | None) -> None:
        folder = self._context.request.folder
        if self._average:
            note = f"The moving average of the policy's weights, with decay {self._ppo.ema_decay}."
            self._save(fence, folder.ema_model, self._average.weights, {}, [note])
        self._save(fence, folder.model, None, metrics, [])

    def salvage(self, fence: Fence | None) -> str:
        best = self._best
        which = f"from after step {best.steps} (reward {best.reward:.3g})" if best.steps else "the one PPO started from"
        self._save(
            fence, self._context.request.folder.model, best.weights, {}, [f"PPO diverged. This model is {which}."]
        )
        return f"The best model from before it, {which}, is kept."

    def _score(
        self, exchanges: list[Exchange], table: Table, rows: Sequence[int], temperature: float, keep: bool = False
    ) -> Rollout:
        notes = [table.note(row) for row in rows]
        return score_rollout(self._models, exchanges, notes, temperature, self._mini_batch_size, keep)

    def _token_rewards(self, rollout: Rollout, kl_coefficient: float) -> Tensor:
        scores, ended = rollout.scores.totals, torch.tensor([completion.ended for completion in rollout.completions])
        self._moments.update(scores)
        deviation, dense = self._moments.deviation, rollout.scores.dense
        shaped = shape_scores(scores, ended, self._moments.mean, deviation, self._ppo.score)
        dense = None if dense is None else dense * score_scale(deviation, self._ppo.score)
        return token_rewards(shaped, rollout.log_ratios, rollout.lengths, kl_coefficient, dense)

    def _set_learning_rates(self, step: int) -> dict[str, float]:
        ppo, delay = self._ppo, self._ppo.critic.warmup_steps
        critic_rate = ppo.critic.learning_rate * learning_rate_factor(ppo, step, self.total_steps)
        # The actor's schedule starts once the critic has warmed up.
        factor = learning_rate_factor(ppo, step - delay, self.total_steps - delay) if step > delay else 0.0
        self._models.actor.set_learning_rate(ppo.learning_rate * factor, value_head_rate=critic_rate)
        if self._models.critic:
            self._models.critic.set_learning_rate(critic_rate)
        rates = {"learning_rate": ppo.learning_rate * factor}
        return rates | {"critic_learning_rate": critic_rate} if ppo.has_critic else rates

    def _learn(
        self, experience: list[Experience], step: int, settings: StepSettings, kept: KeptPasses
    ) -> dict[str, float]:
        history = defaultdict(list)
        batches = list(mini_batches(experience, self._ppo, self._context.spec.seed, step))
        for number, batch in enumerate(batches, start=(step - 1) * len(batches) + 1):
            documents = self._pretraining_batch(number) if settings.trains_actor else []
            metrics, applied = update(self._models, batch, documents, self._ppo, settings, kept)
            kept = KeptPasses()
            for name, value in metrics.items():
                history[name].append(value)
            if self._average and applied and settings.trains_actor:
                self._average.update(self._weights.local())
        return {name: fmean(values) for name, values in history.items()}

    def _pretraining_batch(self, number: int) -> list[Exchange]:
        if self._documents is None:
            return []
        order = RowOrder(len(self._documents), self._mini_batch_size, self._context.spec.seed, Stream.PRETRAIN_ROWS)
        return [Exchange(*self._documents.segments(row)) for row in order.batch(number)]

    def _save(
        self,
        fence: Fence | None,
        folder: Path,
        weights: list[Tensor] | None,
        metrics: dict[str, float],
        notes: list[str],
    ) -> None:
        card = model_card(self._context.request, metrics, notes)
        save_model(fence, folder, self._models.actor.policy, self._weights.export(weights), self._models.codec, card)
