"""Updates of an agent on replay. They need no environment."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch as th
from torch import nn

from sb3_caif.data.frames import FeatureReader
from sb3_caif.data.memory import require_memory
from sb3_caif.data.observations import Frames, Goals, concatenate_frames, count_rows, to_tensors
from sb3_caif.data.replay import SequenceReplay
from sb3_caif.data.sampling import Batch, Sampler, Sampling
from sb3_caif.models.agent import Agent
from sb3_caif.models.base import REFRESH_INTERVAL
from sb3_caif.models.config import Settings
from sb3_caif.models.expansion import compute_expansion_losses
from sb3_caif.models.imagination import compute_behaviour_losses, compute_imitation_loss, sample_starts
from sb3_caif.networks.capture import CapturedStep
from sb3_caif.networks.losses import Terms
from sb3_caif.networks.muon import MuonAdam
from sb3_caif.networks.noise import sample_indices, use_generator
from sb3_caif.networks.precision import use_mixed_precision

MIN_RATE_FACTOR = 0.15
CHECKED_FRAME_COUNT = 256
PRIORITY_INTERVAL = 16  # updates, at most, between reads of their errors, each of which waits for a GPU
Scope = Literal["all", "world", "behaviour"]
GROUPS = {"all": slice(3), "world": slice(1), "behaviour": slice(1, 3)}  # of the optimiser
Step = Callable[[Batch], Terms]


def compute_annealing_factor(progress: float) -> float:
    """Half a cosine, from 1 down to ``MIN_RATE_FACTOR`` as ``progress`` goes from 0 to 1."""
    return 1 - (1 - MIN_RATE_FACTOR) * math.sin(math.pi / 2 * min(1, progress)) ** 2


class Learner:
    """Owns an agent's optimiser and the random generators of its updates."""

    sampler: Sampler

    def __init__(self, agent: Agent, rng: np.random.Generator, settings: Settings) -> None:
        self.agent, self.rng, self.settings = agent, rng, settings
        self.device = agent.updates.device
        self.generator = th.Generator(self.device)
        groups = [{"params": weights, "name": name} for name, weights in agent.get_parameter_groups().items()]
        matrices = agent.world.get_muon_weights(agent.actor_critic)
        self.optimizer = MuonAdam(groups, matrices) if matrices else th.optim.Adam(groups, fused=True)
        self.goals: Goals | None = None  # that collection pursues; the exemplars keep the best matches of masked ones
        self._step: Step | None = None
        self._errors: th.Tensor | None = None  # of the last update
        self._has_recordings = False

    def set_replay(self, replay: SequenceReplay) -> None:
        """Learn from ``replay`` from now on. On a GPU, its frames are mirrored there if they fit."""
        world, frame_bytes = self.agent.world, replay.capacity * replay.pool.record.itemsize
        fits_device = self.device.type == "cuda" and 8 * frame_bytes < th.cuda.mem_get_info(self.device)[0]
        reader = FeatureReader(replay.pool, world.extract_features, self.device, world.caches_features or fits_device)
        self.sampler = Sampler(replay, reader, self.rng)

    def set_settings(self, settings: Settings) -> None:
        """Use ``settings`` from now on. A captured update holds the old values, so it is discarded if they differ."""
        if settings != self.settings:
            self.settings, self._step = settings, None

    def discard_captured_update(self) -> None:
        """Call this after the optimiser's tensors have been replaced."""
        self._step = None

    def run(self, update_count: int, rates: Sequence[float]) -> dict[str, float]:
        """Do ``update_count`` updates at the world model's and the behaviour's rates. Returns each term's mean."""
        world, replay, settings = self.agent.world, self.sampler.replay, self.settings
        replay.require_steps()
        if world.observations.goal_keys and not world.is_goal_conditioned and replay.has_several_goals():
            raise ValueError("Replay holds more than one goal, which needs policy_kwargs={'goal_conditioned': True}.")
        if self._has_recordings != replay.has_recordings:
            self._has_recordings, self._step = replay.has_recordings, None
        self._set_rates(rates)
        if not (done_count := int(self.agent.updates)):
            self._prepare_first_update()
        elif self.agent.exemplars is not None and self.agent.exemplars.frames is None:  # after loading
            self.refresh_exemplars()
        if self._step is None:
            self._step = CapturedStep(self.update, self.generator) if settings["cuda_graph"] else self.update
        # An actor trained in a model that knows nothing yet costs time, and then has to be unlearnt.
        world_count = min(update_count, max(0, settings["world_head_start"] - done_count))
        terms = self._repeat(functools.partial(self.update, scope="world"), world_count, done_count)
        return terms | self._repeat(self._step, update_count - world_count, done_count + world_count)

    def refresh_exemplars(self, searches_all: bool = False) -> None:
        """See :meth:`Exemplars.refresh`. It draws from a generator of its own, so it does not change training."""
        if self.agent.exemplars is not None:
            sampler = Sampler(self.sampler.replay, self.sampler.reader, np.random.default_rng(int(self.agent.updates)))
            self.agent.exemplars.refresh(self.agent.world, sampler, self.goals, searches_all)

    def retarget(self, update_count: int, rates: Sequence[float], goals: list[Goals]) -> dict[str, float]:
        """``run``, on the actor and the critic alone, with one of ``goals`` in place of each goal in replay.

        The rates are annealed, since the noise of the last updates decides how near its goal the body stops.
        """
        self.sampler.replay.require_steps()
        targets = concatenate_frames([self._complete_goal(goal) for goal in goals])
        frames = to_tensors(self.agent.world.observations.fill_frames(targets), self.device)
        # In one memory layout, so that a file and an array give the same result.
        features = self.agent.world.extract_features({key: part.contiguous() for key, part in frames.items()})
        factors = (compute_annealing_factor(index / update_count) for index in range(update_count))

        def update_for_goals(batch: Batch) -> Terms:
            self._set_rates(np.multiply(rates, next(factors)).tolist())
            goal = count_rows(batch.frames) + sample_indices(count_rows(targets), batch.goal.shape, self.device)
            frames = {key: th.cat([part, features[key]]) for key, part in batch.frames.items()}
            return self.update(batch._replace(frames=frames, goal=goal), "behaviour")

        return self._repeat(update_for_goals, update_count)

    def _complete_goal(self, goal: Goals) -> Frames:
        """A whole goal itself, or the frames of replay that best match a masked one."""
        if goal.masks:
            self.goals = goal
            self.refresh_exemplars(searches_all=True)
        return concatenate_frames(self.agent.complete_goals(goal))

    def compute_gradients(self, batch: Batch, scope: Scope = "all") -> Terms:
        """Leave each loss's gradient on its own group of weights, and return every term."""
        world, settings = self.agent.world, self.settings
        world_weights, actor_weights, critic_weights = (group["params"] for group in self.optimizer.param_groups)
        terms: Terms = {}
        if scope == "behaviour":
            with th.no_grad(), use_mixed_precision(settings["precision"], self.device):
                inference = world.infer_states(batch, settings)
        else:
            with use_mixed_precision(settings["precision"], self.device):
                world_loss, past, inference = world.compute_losses(batch, settings)
            world_loss.backward(inputs=world_weights)
            self._errors = inference.errors
            terms = {f"past/{name}": term.detach() for name, term in past.items()}
        if scope == "world":
            return terms
        recorded_fraction = batch.recorded.float().mean() if self._has_recordings else None
        with use_mixed_precision(settings["precision"], self.device):
            starts = sample_starts(world, inference, batch, settings)
            expands = world.expands_options and self.agent.is_discrete
            compute_losses = compute_expansion_losses if expands else compute_behaviour_losses
            actor_loss, critic_loss, future = compute_losses(self.agent, starts, settings, recorded_fraction)
            if recorded_fraction is not None:
                future["imitation"] = compute_imitation_loss(self.agent, inference, batch)
                actor_loss = actor_loss + future["imitation"]
        actor_loss.backward(inputs=actor_weights)
        critic_loss.backward(inputs=critic_weights)
        return terms | {f"future/{name}": term.detach() for name, term in future.items()}

    def update(self, batch: Batch, scope: Scope = "all") -> Terms:
        """One gradient step, or none if any term is not finite.

        Nothing here reads a tensor's value on the host, so the step can be captured as a CUDA graph.
        """
        agent, settings = self.agent, self.settings
        self.optimizer.zero_grad()
        terms = self.compute_gradients(batch, scope)
        is_finite = self._apply_gradients(terms, scope)
        agent.updates += is_finite
        if scope != "world":
            tau = settings["tau"] * (is_finite & (agent.updates % settings["target_update_interval"] == 0))
            return_range = th.where(is_finite, terms["future/return_range"], agent.actor_critic.return_range)
            agent.actor_critic.update_statistics(return_range, tau)
        return terms

    def get_sampling(self) -> Sampling:
        """The batches that the settings ask for."""
        settings = self.settings
        return Sampling(
            settings["batch_size"],
            settings["sequence_length"],
            settings["terminal_fraction"],
            settings["future_steps"] if self.agent.world.uses_future else 0,
            settings["rare_fraction"],
            self.agent.world.priority_fraction,
            static_shapes=settings["cuda_graph"],
        )

    def _apply_gradients(self, terms: Terms, scope: Scope) -> th.Tensor:
        """Clip, add the norms to ``terms``, and step if every term is finite. Returns whether they were."""
        for group in self.optimizer.param_groups[GROUPS[scope]]:
            norm = nn.utils.clip_grad_norm_(group["params"], self.settings["max_grad_norm"], foreach=True)
            terms[f"train/{group['name']}_gradient_norm"] = norm
        is_finite = th.stack(list(terms.values())).isfinite().all()
        # The fused optimisers skip their step on this flag, which is how GradScaler drives them.
        vars(self.optimizer)["found_inf"] = (~is_finite).float()
        self.optimizer.step()
        return is_finite

    def _prepare_first_update(self) -> None:
        world, replay, settings = self.agent.world, self.sampler.replay, self.settings
        step_count = settings["batch_size"] * settings["sequence_length"]
        require_memory(8 * step_count**2, "Contrasting every pair in a batch", "Lower batch_size or sequence_length.")
        with replay.lock:
            indices = replay.get_indices()[:: -(-replay.size() // CHECKED_FRAME_COUNT)]
            frames = replay.pool.gather(replay.columns["frame"][indices])
        for key, sensor in world.observations.sensors.items():
            sensor.check_sample(frames[key], key)
        with th.no_grad(), use_generator(self.generator):
            world.calibrate(self.sampler)
        if pretraining := world.get_pretraining(settings):
            update_count, sampling, compute_terms = pretraining

            def pretrain(batch: Batch) -> Terms:
                self.optimizer.zero_grad()
                with use_mixed_precision(settings["precision"], self.device):
                    losses = compute_terms(batch)
                th.stack(list(losses.values())).sum().backward()
                terms = {f"past/{name}": loss.detach() for name, loss in losses.items()}
                self._apply_gradients(terms, "world")
                return terms

            self._repeat(pretrain, update_count, sampling=sampling)

    def _write_priorities(self, errors: list[tuple[th.Tensor, th.Tensor]]) -> None:
        """Move pairs of rows and errors out of ``errors``, into replay."""
        rows, values = (th.cat(column).cpu().numpy() for column in zip(*errors, strict=True))
        self.sampler.replay.columns["priority"][rows % self.sampler.replay.capacity] = values
        errors.clear()

    def _set_rates(self, rates: Sequence[float]) -> None:
        is_captured = self.settings["cuda_graph"]
        for group, rate in zip(self.optimizer.param_groups, (*rates, rates[-1]), strict=True):
            # A graph reads its learning rate from a tensor; a number would be frozen into it.
            if is_captured and self._step is None:
                group["lr"] = th.zeros((), device=self.device)
            group["lr"], group["capturable"] = group["lr"].fill_(rate) if is_captured else rate, is_captured

    def _repeat(
        self, step: Step, update_count: int, done_count: int | None = None, sampling: Sampling | None = None
    ) -> dict[str, float]:
        """With ``done_count``, the updates so far, statistics and priorities are kept up to date as well."""
        if not update_count:
            return {}
        total, sampling = th.zeros((), device=self.device), sampling or self.get_sampling()
        errors: list[tuple[th.Tensor, th.Tensor]] = []
        with use_generator(self.generator):
            for index in range(update_count):
                if done_count is not None and (done_count + index) % REFRESH_INTERVAL == 0:
                    with th.no_grad():
                        self.agent.world.refresh(self.sampler, done_count + index)
                    self.refresh_exemplars()
                batch = self.sampler.sample_batch(sampling)
                terms = step(batch)
                total = total + th.stack(list(terms.values()))
                if done_count is not None and self._errors is not None:
                    errors.append((batch.row[-len(self._errors) :], self._errors.clone()))
                    if len(errors) == PRIORITY_INTERVAL or index == update_count - 1:
                        self._write_priorities(errors)
        means = dict(zip(terms, (total / update_count).tolist(), strict=True))
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise ValueError(
                    f"{name} is not finite. That update was skipped, so the weights are the last good ones."
                )
        return means
