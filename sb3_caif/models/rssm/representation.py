"""What ties a state to its frame: contrast, or reconstruction."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import cast

import torch as th
from torch import nn

from sb3_caif.data.sampling import Batch
from sb3_caif.models.rssm.config import RssmArchitecture, RssmSettings
from sb3_caif.networks.decoders import Decoder, PaperDecoder, PatchDecoder, VectorDecoder
from sb3_caif.networks.encoders import DictEncoder
from sb3_caif.networks.layers import Layers, gather_rows
from sb3_caif.networks.losses import compute_info_nce


class Representation(nn.Module, ABC):
    """The accuracy term of the free energy of the past."""

    term: str  # its name in the logs

    @abstractmethod
    def compute_loss(
        self, states: th.Tensor, features: th.Tensor, encoder: DictEncoder, batch: Batch, settings: RssmSettings
    ) -> tuple[th.Tensor, float]:
        """The term for (L, B, S) states and the (U, F) features of the batch's frames, and its weight."""


class Contrast(Representation):
    """The critic f(o, s) = h(o) . g(s) of equation 8: each state picks its own frame from all L x B.

    :param feature_size: How many of a frame's first features h reads.
    """

    term = "contrast"

    def __init__(self, feature_size: int, state_size: int, arch: RssmArchitecture, layers: Layers) -> None:
        super().__init__()
        self.feature_size = feature_size
        self.state_head = layers.build_stack(state_size, 1, arch["contrast_size"]).append(nn.Tanh())
        wide = replace(layers, width=arch["frame_head_width"])
        self.frame_head = wide.build_stack(feature_size, 1, arch["contrast_size"]).append(nn.Tanh())

    def compute_scores(self, states: th.Tensor, features: th.Tensor, index: th.Tensor) -> th.Tensor:
        """f for every pair of (N, S) states and the frames at ``index`` among (U, F) ``features``."""
        # The paper's encoder starts with frames all but alike. In bfloat16 their differences are rounding noise,
        # which the heads remove by saturating permanently.
        with th.autocast(states.device.type, enabled=False):
            frames = gather_rows(self.frame_head(features[:, : self.feature_size].float()), index)
            return self.state_head(states) @ frames.T

    def compute_loss(
        self, states: th.Tensor, features: th.Tensor, encoder: DictEncoder, batch: Batch, settings: RssmSettings
    ) -> tuple[th.Tensor, float]:
        scores = self.compute_scores(states.flatten(0, 1), features, batch.frame.flatten())
        copies = batch.frame_copies.flatten() if settings["merge_identical_frames"] else None
        return compute_info_nce(scores, copies), settings["contrast_weight"]


class Reconstruction(Representation):
    """The likelihood p(o | s) of equation 2: a Gaussian around each key's decoded frame, without its constant."""

    term = "reconstruction"

    def __init__(self, encoder: DictEncoder, state_size: int, arch: RssmArchitecture, layers: Layers) -> None:
        super().__init__()
        self.decoders = nn.ModuleList()
        for shape in (tuple(part.mean.shape) for _, part in encoder.items()):
            if len(shape) == 1:
                self.decoders.append(VectorDecoder(state_size, shape, layers))
            elif arch["encoder"] == "paper":
                self.decoders.append(PaperDecoder(state_size, shape))
            else:
                self.decoders.append(PatchDecoder(state_size, shape, layers))

    def compute_loss(
        self, states: th.Tensor, features: th.Tensor, encoder: DictEncoder, batch: Batch, settings: RssmSettings
    ) -> tuple[th.Tensor, float]:
        losses = []
        for (key, part), decoder in zip(encoder.items(), cast(list[Decoder], self.decoders), strict=True):
            chunks = zip(part.split_rows(states.flatten(0, 1)), part.split_rows(batch.frame.flatten()), strict=True)
            errors = [
                (decoder(chunk) - part.standardise(batch.frames[key][index])).square().flatten(1).sum(1).float()
                for chunk, index in chunks
            ]
            losses.append(decoder.precision / 2 * th.cat(errors).mean())
        return th.stack(losses).sum(), settings["reconstruction_weight"]
