"""Frames as a second camera might have taken them."""

import torch as th
from torch.nn import functional as F

from sb3_caif.networks.noise import sample_normal, sample_uniform

SHIFT = 0.04  # of a side, at most
EXPOSURE = 0.25
NOISE_STD = 4.0  # grey levels


def augment_images(frames: th.Tensor) -> th.Tensor:
    """(N, C, H, W) images, each shifted, brightened or darkened, and with noise. Returns floats from 0 to 255."""
    count, device = len(frames), frames.device
    with th.autocast(device.type, enabled=False):
        uniform_samples = 2 * sample_uniform((count, 3, 1), device) - 1
        transforms = th.cat([th.eye(2, device=device).expand(count, 2, 2), 2 * SHIFT * uniform_samples[:, :2]], 2)
        grid = F.affine_grid(transforms, list(frames.shape), align_corners=False)
        shifted = F.grid_sample(frames.float(), grid, "nearest", "border", align_corners=False)
        noise = NOISE_STD * sample_normal(frames.shape[1:], device)
        return th.addcmul(noise, shifted, 1 + EXPOSURE * uniform_samples[:, 2:, :, None]).clamp_(0, 255)
