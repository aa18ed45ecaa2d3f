"""A sample of replay that stays with the weights. It completes partial goals, and calibrates distances to goals."""

import numpy as np
import torch as th
from torch import nn

from sb3_caif.data.images import resize_images
from sb3_caif.data.observations import Frames, Goals, Tensors, concatenate_frames, select_rows, to_tensors
from sb3_caif.data.sampling import Sampler
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.models.base import WorldModel

EXEMPLAR_COUNT = 384
THUMBNAIL_SIZE = (16, 16)
MATCH_COUNT = 16  # exemplars that stand for one partial goal
MEAN_COLOUR_WEIGHT = 4.0
TRACKED_GOAL_LIMIT = 4
RUN_LENGTH = 32  # rows
STEP_COUNTS = (1, 2, 4, 8, 16, 32)
FAST_QUANTILE = 0.98  # of the distances that replay covers in so many steps
ARRIVAL_RADIUS = 0.15  # of the mean distance between two frames
MASKED_ARRIVAL_FRACTION = 0.35  # of the way from the best exemplar's error to a typical one's
SUPPORT_FACTOR = 3.0  # on the largest usual distance between an exemplar and its nearest neighbour


class Exemplars(nn.Module):
    """Thumbnails and embeddings of some observed frames, in the keys that goals cover.

    A masked goal is no frame, so it has no embedding. The exemplars that match it best where it matters stand for it,
    and any of them counts as success.
    """

    thumbnails: th.Tensor  # (EXEMPLAR_COUNT, D) standardised
    center: th.Tensor  # (D,)
    scale: th.Tensor  # (D,)
    embeddings: th.Tensor  # (EXEMPLAR_COUNT, E)
    radius: th.Tensor  # within which a goal is reached; 0 until the first refresh
    support_radius: th.Tensor  # from the nearest exemplar, beyond which an embedding is outside the data
    reach: th.Tensor  # the distance that fast motion covers in 0 steps, and in each of STEP_COUNTS

    def __init__(self, world: WorldModel) -> None:
        super().__init__()
        self.sensors = {key: world.observations.sensors[key] for key in world.observations.goal_keys}
        self.sizes = [
            sensor.shape[0] * (THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1] if isinstance(sensor, ImageSensor) else 1)
            for sensor in self.sensors.values()
        ]
        self.register_buffer("thumbnails", th.zeros(EXEMPLAR_COUNT, sum(self.sizes)))
        self.register_buffer("center", th.zeros(sum(self.sizes), dtype=th.float64))
        self.register_buffer("scale", th.ones(sum(self.sizes)))
        self.register_buffer("embeddings", th.zeros(EXEMPLAR_COUNT, world.embedding_size))
        self.register_buffer("radius", th.zeros(()))
        self.register_buffer("support_radius", th.zeros(()))
        self.register_buffer("reach", th.arange(len(STEP_COUNTS) + 1.0))
        self.frames: Frames | None = None  # the exemplars themselves, which are not saved
        self._matches: Frames | None = None
        self._searched_row = 0

    def make_thumbnails(self, frames: Tensors) -> th.Tensor:
        """(N, D) from stored frames, standardised."""
        return (self._flatten(frames).double() - self.center).float() * self.scale

    def make_weights(self, masks: Tensors) -> th.Tensor:
        """(N, D) from masks. A thumbnail's pixel that is partly masked out counts for little."""
        weights = {
            key: masks[key].float()[:, None].expand(-1, sensor.shape[0], -1, -1)
            if isinstance(sensor, ImageSensor)
            else masks[key].float()
            for key, sensor in self.sensors.items()
        }
        return self._flatten(weights) ** 3

    def compute_errors(self, goals: th.Tensor, weights: th.Tensor, thumbnails: th.Tensor | None = None) -> th.Tensor:
        """(N, K): the weighted squared error of each exemplar, or of other ``thumbnails``, from each of N goals."""
        thumbnails = self.thumbnails if thumbnails is None else thumbnails
        cross = weights @ thumbnails.square().T - 2 * (weights * goals) @ thumbnails.T
        return cross + (weights * goals.square()).sum(1, keepdim=True)

    def compute_match_costs(self, goals: th.Tensor, weights: th.Tensor, thumbnails: th.Tensor) -> th.Tensor:
        """(N, K): ``compute_errors``, plus the squared error of each image channel's weighted mean.

        By pixels alone, an object that is half in place would match worse than one that is outside the mask.
        """
        costs, parts = self.compute_errors(goals, weights, thumbnails), (goals, weights, thumbnails)
        for sensor, *columns in zip(self.sensors.values(), *(part.split(self.sizes, 1) for part in parts), strict=True):
            if isinstance(sensor, ImageSensor):
                goal, weight, thumbnail = (part.unflatten(1, (sensor.shape[0], -1)).transpose(0, 1) for part in columns)
                sums = weight @ thumbnail.mT - (weight * goal).sum(2, keepdim=True)  # (C, N, K)
                costs = costs + MEAN_COLOUR_WEIGHT * (sums.square() / (weight.sum(2, keepdim=True) + 1e-9)).sum(0)
        return costs

    def find_matches(self, goals: Tensors, masks: Tensors) -> th.Tensor:
        """(MATCH_COUNT, N): the indices of the exemplars that stand for each masked goal."""
        costs = self.compute_match_costs(self.make_thumbnails(goals), self.make_weights(masks), self.thumbnails)
        # A frame may be kept twice, once with the goal pasted over it. That copy comes first, and must win the tie.
        costs = costs * (1 + 1e-4 * th.arange(EXEMPLAR_COUNT, device=costs.device))
        return costs.topk(MATCH_COUNT, largest=False).indices.T

    def is_masked_goal_reached(self, frames: Tensors, goals: Tensors, masks: Tensors) -> th.Tensor:
        """(N,): whether each frame matches its goal, where that matters, far better than a typical one does."""
        goal_thumbnails, weights = self.make_thumbnails(goals), self.make_weights(masks)
        errors = self.compute_errors(goal_thumbnails, weights)
        best, typical = errors.amin(1), errors.topk(EXEMPLAR_COUNT // 4).values[:, -1]
        error = (weights * (self.make_thumbnails(frames) - goal_thumbnails).square()).sum(1)
        # While no exemplar shows the goal, the best of them is no standard.
        return error <= th.lerp(th.minimum(best, typical / 2), typical, MASKED_ARRIVAL_FRACTION)

    def is_masked_goal_in_data(self, goals: Tensors, masks: Tensors) -> th.Tensor:
        """(N,): whether some exemplar matches each goal, where that matters, far better than a typical one does."""
        errors = self.compute_errors(self.make_thumbnails(goals), self.make_weights(masks))
        return errors.amin(1) <= errors.topk(EXEMPLAR_COUNT // 4).values[:, -1] / 2

    def estimate_steps(self, distances: th.Tensor) -> th.Tensor:
        """The steps in which fast motion covers each of (N,) distances: linear between those that were measured."""
        counts = th.tensor([0, *STEP_COUNTS], device=distances.device)
        shares = ((distances[:, None] - self.reach[:-1]) / (self.reach[1:] - self.reach[:-1])).clamp(0, 1)
        beyond = (distances / self.reach[-1] - 1).relu() * STEP_COUNTS[-1]
        return (shares * (counts[1:] - counts[:-1])).sum(1) + beyond

    def measure_novelty(self, embeddings: th.Tensor) -> th.Tensor:
        """The distance of (..., E) embeddings from their nearest exemplars, in units of ``support_radius``."""
        nearest = th.cdist(embeddings.detach().flatten(0, -2), self.embeddings).argmin(1).view(embeddings.shape[:-1])
        return th.linalg.vector_norm(embeddings - self.embeddings[nearest], dim=-1) / self.support_radius.clamp(
            min=1e-6
        )

    @th.no_grad()
    def refresh(self, world: WorldModel, sampler: Sampler, goals: Goals | None, searches_all: bool = False) -> None:
        """Draw new exemplars, keep the best matches of masked ``goals`` among them, and calibrate the distances.

        :param searches_all: Look for those matches in all of replay, and not only in what is new since the last call.
        """
        replay, device = sampler.replay, self.radius.device
        with replay.lock:
            rows = [sampler.sample_rows(EXEMPLAR_COUNT)]
            for count in np.diff([0, *STEP_COUNTS]):
                rows.append(sampler.advance_rows(rows[-1], np.full(EXEMPLAR_COUNT, count)))
            slots = sampler.get_column("frame", np.stack(rows))
            frames, features = replay.pool.gather(slots[0]), sampler.reader.gather(slots.ravel())
        paths = world.embed_goal(world.encode(features)).unflatten(0, slots.shape)
        self._calibrate(paths, len(np.unique(slots[0])) < EXEMPLAR_COUNT / 2)
        flat = self._flatten(to_tensors(frames, device)).double()
        self.center.copy_(flat.mean(0))
        for sensor, scale, variance in zip(
            self.sensors.values(), self.scale.split(self.sizes), flat.var(0).split(self.sizes), strict=True
        ):
            variance = variance.sum() if isinstance(sensor, ImageSensor) else variance * len(variance)
            scale.copy_(variance.where(variance > 1e-18, 1).rsqrt())
        embeddings, shown = paths[0], frames
        if goals is not None and goals.masks is not None:
            matches, completed = self._search_matches(sampler, goals, searches_all)
            shown, frames = (
                select_rows(concatenate_frames([part, frames]), slice(EXEMPLAR_COUNT)) for part in (matches, completed)
            )
            features = world.extract_features(to_tensors(completed, device))
            embeddings = th.cat([world.embed_goal(world.encode(features)), embeddings])[:EXEMPLAR_COUNT]
        self.thumbnails.copy_(self.make_thumbnails(to_tensors(shown, device)))
        self.embeddings.copy_(embeddings)
        self.frames = frames

    def _flatten(self, frames: Tensors) -> th.Tensor:
        parts = [
            resize_images(frames[key].float(), THUMBNAIL_SIZE) if isinstance(sensor, ImageSensor) else frames[key]
            for key, sensor in self.sensors.items()
        ]
        return th.cat([part.flatten(1) for part in parts], 1)

    def _calibrate(self, paths: th.Tensor, frames_recur: bool) -> None:
        """From (1 + len(STEP_COUNTS), N, E) embeddings of N frames and of those that followed them."""
        pairs, covered = th.cdist(paths[0], paths[0]), (paths - paths[0]).norm(dim=-1)
        radius = ARRIVAL_RADIUS * pairs.mean()
        if frames_recur and (moves := covered[1][covered[1] > 1e-4]).numel():  # as on a grid, where beside is not at
            radius = th.minimum(radius, moves.quantile(0.1) / 2)
        neighbours = pairs.where(pairs > 1e-2 * radius, pairs.max()).amin(1)
        self.radius.copy_(radius.clamp(min=1e-6))
        self.support_radius.copy_(th.maximum(SUPPORT_FACTOR * neighbours.quantile(0.9), self.radius))
        increments = 1e-6 * th.arange(len(paths), device=paths.device)
        self.reach.copy_(covered.quantile(FAST_QUANTILE, 1).cummax(0).values * (1 + increments) + increments)

    def _search_matches(self, sampler: Sampler, goals: Goals, searches_all: bool) -> tuple[Frames, Frames]:
        """The frames of replay that best match the first few masked goals, and each with its goal pasted over it.

        A run of rows gives one match at most, so that the matches differ in what the mask leaves out.
        """
        assert goals.masks is not None
        replay, device = sampler.replay, self.radius.device
        goal_frames = select_rows(concatenate_frames(goals.alternatives), slice(TRACKED_GOAL_LIMIT))
        masks = select_rows(concatenate_frames([goals.masks] * len(goals.alternatives)), slice(TRACKED_GOAL_LIMIT))
        thumbnails = self.make_thumbnails(to_tensors(goal_frames, device))
        weights = self.make_weights(to_tensors(masks, device))

        def rank(frames: Frames, count: int) -> np.ndarray:
            costs = self.compute_match_costs(thumbnails, weights, self.make_thumbnails(to_tensors(frames, device)))
            return costs.topk(min(count, costs.shape[1]), largest=False).indices.cpu().numpy()

        is_new_search = searches_all or self._matches is None or self._searched_row > replay.rows_added
        best, end = [] if self._matches is None or is_new_search else [self._matches], replay.rows_added
        for start in range(max(replay.oldest, 0 if is_new_search else self._searched_row), end, RUN_LENGTH):
            with replay.lock:
                rows = np.arange(start, min(start + RUN_LENGTH, end))
                found = replay.pool.gather(sampler.get_column("frame", rows.clip(replay.oldest)))
            best.append(select_rows(found, np.unique(rank(found, 1))))
        candidates = concatenate_frames(best)
        indices = rank(candidates, MATCH_COUNT)
        self._matches, self._searched_row = select_rows(candidates, np.unique(indices)), end
        matches, owners = select_rows(candidates, indices.ravel()), np.arange(len(indices)).repeat(indices.shape[1])
        completed = dict(matches)
        for key, sensor in self.sensors.items():
            is_inside = sensor.to_weights(masks[key])[owners] > 0.99
            completed[key] = np.where(is_inside, goal_frames[key][owners], matches[key])
        return matches, completed
