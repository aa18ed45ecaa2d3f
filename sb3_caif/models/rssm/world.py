"""The RSSM behind the world-model interface, and its free energy of the past."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch.nn import functional as F

from sb3_caif.data.actions import ActionCodec
from sb3_caif.data.observations import ObservationCodec, Tensors, count_rows, select_rows
from sb3_caif.data.sampling import Batch, Sampler, Sampling
from sb3_caif.data.sensors import ImageSensor, Sensor
from sb3_caif.models.base import Inference, Preferences, WorldModel
from sb3_caif.models.config import METRIC, RSSM
from sb3_caif.models.rssm import config
from sb3_caif.models.rssm.augmentation import augment_images
from sb3_caif.models.rssm.config import RssmArchitecture, RssmSettings
from sb3_caif.models.rssm.controllable import SPAN, ControllableEncoder
from sb3_caif.models.rssm.dynamics import Dynamics, to_gaussian
from sb3_caif.models.rssm.likelihood import LikelihoodUtility
from sb3_caif.models.rssm.representation import Contrast, Reconstruction
from sb3_caif.models.rssm.reward import RewardUtility
from sb3_caif.models.rssm.utility import PaperUtility, TemporalUtility, Utility
from sb3_caif.networks.encoders import DictEncoder, Encoder, ImageEncoder, PaperEncoder, PatchEncoder, VectorEncoder
from sb3_caif.networks.layers import gather_rows
from sb3_caif.networks.losses import Terms, compute_complexity

CALIBRATION_FRAME_COUNT = 1024


class Rssm(WorldModel):
    """An encoder, recurrent dynamics, a representation, a utility and a head that predicts termination."""

    name = "rssm"
    settings_type, architecture_type = RssmSettings, RssmArchitecture

    def __init__(self, observations: ObservationCodec, actions: ActionCodec, architecture: RssmArchitecture) -> None:
        super().__init__(observations, actions, architecture)
        arch, layers, utility = architecture.copy(), self.layers, architecture["utility"]
        arch["goal_conditioned"] = self.is_goal_conditioned
        self.encoder = DictEncoder({key: self._make_encoder(one, actions) for key, one in observations.sensors.items()})
        covered_sizes = [part.size for key, part in self.encoder.items() if key in observations.goal_keys]
        self.goal_feature_size = sum(covered_sizes) or self.encoder.size
        gain = arch["continuous_action_gain"] if self.is_continuous else 1.0
        self.dynamics = Dynamics(self.encoder.size, actions.size, gain, arch, layers)
        self.state_size = self.dynamics.size
        self.representation: Contrast | Reconstruction
        if arch["representation"] == "contrast":  # the paper's utility embeds goals with the contrast's own head
            feature_size = self.goal_feature_size if utility == "paper" else self.encoder.size
            self.representation = Contrast(feature_size, self.state_size, arch, layers)
        else:
            self.representation = Reconstruction(self.encoder, self.state_size, arch, layers)
        self.utility = self._make_utility(actions.size, arch)
        self.termination_head = layers.build_stack(self.state_size, 1, 1)
        self.embedding_size, self.reads_rewards = self.utility.size, utility == "reward"
        self.is_metric, self.uses_future = utility in ("temporal", "paper"), utility == "temporal"
        self.has_curiosity = self.is_goal_conditioned and utility == "temporal"

    def _make_encoder(self, sensor: Sensor, actions: ActionCodec) -> Encoder:
        if not isinstance(sensor, ImageSensor):
            return VectorEncoder(sensor.input_shape, getattr(th, sensor.dtype.name), self.layers)
        match self.architecture["encoder"]:
            case "controllable":
                return ControllableEncoder(sensor.shape, actions.size, self.layers)
            case "paper":
                return PaperEncoder(sensor.shape)
        return PatchEncoder(sensor.shape, self.layers)

    def _make_utility(self, action_size: int, arch: RssmArchitecture) -> Utility:
        sizes, goal_keys = (self.goal_feature_size, self.state_size), self.observations.goal_keys
        match arch["utility"], self.representation:
            case "temporal", _:
                return TemporalUtility(*sizes, action_size, arch["temporal_size"], self.layers)
            case "paper", Contrast() as critic:
                return PaperUtility(arch["contrast_size"], critic.state_head, critic.frame_head)
            case "likelihood", Reconstruction() as likelihood:
                return LikelihoodUtility(self.encoder, self.dynamics, likelihood.decoders, goal_keys, arch["goal_size"])
            case "reward", _:
                return RewardUtility(*sizes, arch, self.layers)
        raise ValueError(f"utility='{arch['utility']}' cannot be built on representation='{arch['representation']}'.")

    @classmethod
    def get_parts(cls, architecture: Any) -> set[str]:
        parts = {"contrast": config.CONTRAST, "reconstruction": config.RECONSTRUCTION, "reward": config.REWARD}
        parts |= {"temporal": config.TEMPORAL, "controllable": config.CONTROLLABLE}
        return {RSSM, METRIC if architecture["utility"] == "temporal" else RSSM} | {
            parts.get(architecture[key], RSSM) for key in ("representation", "utility", "encoder")
        }

    @classmethod
    def select_defaults(cls, architecture: Any, is_continuous: bool) -> dict[str, Any]:
        return config.select_defaults(architecture, is_continuous, has_optional_goal=False)

    def get_defaults(self) -> dict[str, Any]:
        arch = self.architecture | ({} if self._get_controllable_encoders() else {"encoder": "patch"})
        return config.select_defaults(arch, self.is_continuous, self.observations.has_optional_goal)

    def calibrate(self, sampler: Sampler) -> None:
        with sampler.replay.lock:
            frames = sampler.gather_features(sampler.sample_rows(CALIBRATION_FRAME_COUNT))
        for key, encoder in self.encoder.items():
            encoder.calibrate(frames[key])

    def get_pretraining(self, settings: Any) -> tuple[int, Sampling, Callable[[Batch], Terms]] | None:
        # The controllable encoder needs thousands of updates, which cost a fifth as much without the rest of the model.
        length = min(SPAN, settings["sequence_length"])  # more sequences show more backgrounds
        sampling = Sampling(settings["batch_size"] * settings["sequence_length"] // length, length)
        pretraining = settings["encoder_head_start"], sampling, self._compute_controllability
        return pretraining if self._get_controllable_encoders() else None

    def encode(self, features: Tensors) -> th.Tensor:
        return self.encoder(features)

    def embed_goal(self, encoded: th.Tensor) -> th.Tensor:
        return self.utility.frame_head(encoded[:, : self.goal_feature_size])

    def embed_state(self, states: th.Tensor) -> th.Tensor:
        return self.utility.state_head(states)

    def observe(self, state: th.Tensor, action: th.Tensor, encoded: th.Tensor, sample: bool) -> th.Tensor:
        dynamics = self.dynamics
        return dynamics.filter(dynamics.split(state), action, dynamics.evidence(encoded), sample)[0].flatten()

    def imagine(self, state: th.Tensor, action: th.Tensor, sample: bool = True) -> th.Tensor:
        return self.dynamics.imagine(self.dynamics.split(state), action, sample).flatten()

    def score(self, embeddings: th.Tensor, preferences: Preferences) -> Terms:
        return self.utility.score(embeddings, preferences)

    def sum_utility(self, terms: Terms, settings: Any) -> th.Tensor:
        utility = super().sum_utility(terms, settings)
        if settings.get("goal_radius") and isinstance(self.utility, TemporalUtility):
            return self.utility.saturate(utility, settings["goal_radius"])
        return utility

    def score_novelty(self, embeddings: th.Tensor, preferences: Preferences, settings: Any) -> th.Tensor:
        assert isinstance(self.utility, TemporalUtility)
        return self.utility.score_novelty(embeddings, preferences)

    def predict_termination(self, states: th.Tensor) -> th.Tensor:
        return self.termination_head(states)[..., 0].float().sigmoid()

    def depict(self, states: th.Tensor, key: str, candidates: Tensors) -> th.Tensor:
        if isinstance(self.representation, Contrast):
            features = self.encode(self.extract_features(candidates))
            index = th.arange(count_rows(candidates), device=states.device)
            return candidates[key][self.representation.compute_scores(states, features, index).argmax(1)]
        encoder, sensor = dict(self.encoder.items())[key], self.observations.sensors[key]
        frames = self.representation.decoders[self.encoder.keys.index(key)](states) / encoder.scale + encoder.mean
        if isinstance(sensor, ImageSensor):
            frames = frames.clamp(0, 255) * (sensor.layout.span / 255) + sensor.layout.low
        return frames if candidates[key].is_floating_point() else frames.round().to(candidates[key].dtype)

    def compute_losses(self, batch: Batch, settings: RssmSettings) -> tuple[th.Tensor, Terms, Inference]:
        """Equation 8, or 2, plus the heads' own losses."""
        features, states, prior, posterior = self._filter(batch)
        embeddings = self.embed_goal(features)
        kl = compute_complexity(
            to_gaussian(posterior), to_gaussian(prior), settings["kl_posterior_weight"], settings["kl_prior_weight"]
        ).mean()
        accuracy, weight = self.representation.compute_loss(states, features, self.encoder, batch, settings)
        free_energy = weight * accuracy + kl.clamp(min=settings["free_nats"])
        logits = self.termination_head(states if settings["endings_shape_state"] else states.detach())[..., 0].float()
        heads = {
            "termination": F.binary_cross_entropy_with_logits(logits, batch.terminal.float()),
            **self.utility.compute_losses(states, embeddings, batch, settings),
            **(self._compute_controllability(batch) or self._compute_invariance(embeddings, batch, settings)),
            **self._compute_multi_step_loss(states, embeddings, batch, settings),
        }
        terms = {self.representation.term: accuracy, "complexity": kl, "free_energy": free_energy}
        return th.stack([free_energy, *heads.values()]).sum(), terms | heads, Inference(states, embeddings)

    def infer_states(self, batch: Batch, settings: Any) -> Inference:
        features, states, _, _ = self._filter(batch)
        return Inference(states, self.embed_goal(features))

    def _filter(self, batch: Batch) -> tuple[th.Tensor, th.Tensor, th.Tensor, th.Tensor]:
        """Each frame's features, and each step's state, prior and posterior."""
        features = self.encoder(batch.frames)
        evidence = gather_rows(self.dynamics.evidence(features), batch.frame)
        state, prior, posterior = self.dynamics.filter_sequences(evidence, batch.action, batch.first)
        return features, state.flatten(), prior, posterior

    def _get_controllable_encoders(self) -> dict[str, ControllableEncoder]:
        return {key: part for key, part in self.encoder.items() if isinstance(part, ControllableEncoder)}

    def _compute_controllability(self, batch: Batch) -> Terms:
        encoders = self._get_controllable_encoders()
        losses = [encoder.compute_inverse_loss(batch.frames[key], batch) for key, encoder in encoders.items()]
        return {"controllability": th.stack(losses).sum()} if losses else {}

    def _compute_invariance(self, embeddings: th.Tensor, batch: Batch, settings: RssmSettings) -> Terms:
        """How far a frame's embedding moves when its images are shifted and brightened."""
        image_keys = [key for key, part in self.encoder.items() if isinstance(part, ImageEncoder)]
        if not (settings["invariance_weight"] and image_keys):
            return {}
        frames = select_rows(batch.frames, batch.frame[-1])
        moved = self.embed_goal(self.encoder(frames | {key: augment_images(frames[key]) for key in image_keys}))
        error = moved.float() - gather_rows(embeddings.detach(), batch.frame[-1])
        return {"invariance": settings["invariance_weight"] * error.square().mean()}

    def _compute_multi_step_loss(
        self, states: th.Tensor, embeddings: th.Tensor, batch: Batch, settings: RssmSettings
    ) -> Terms:
        """How far the prior, run on under the replayed actions, strays from the frames that followed."""
        if not (settings["foresight_weight"] and isinstance(self.utility, TemporalUtility)):
            return {}
        start = len(states) // 3 + 1
        imagined = [states[start - 1]]
        for action in batch.action[start:]:
            imagined.append(self.imagine(imagined[-1], action))
        error = self.embed_state(th.stack(imagined[1:])).float() - gather_rows(embeddings.detach(), batch.frame[start:])
        distance = th.linalg.vector_norm(error, dim=-1) * (batch.first[start:].cumsum(0) == 0)
        return {"foresight": settings["foresight_weight"] * distance.mean()}
