"""MiniGrid tasks, seen as the agent's partial view in 64x64 pixels."""

import functools
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_caif.data.goals import AnyOf
from sb3_caif.envs.goal import GoalImageWrapper
from sb3_caif.envs.render_modes import check_render_mode

try:
    from minigrid.core.grid import Grid
    from minigrid.minigrid_env import MiniGridEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The MiniGrid tasks need minigrid: run `pip install minigrid` or `uv pip install minigrid`."
    ) from error

VIEW_SIZE = 7
TILE_SIZE = 9
AGENT_CELL = (VIEW_SIZE // 2, VIEW_SIZE - 1)  # the agent's cell in its own view
EAST, SOUTH, UP = 0, 1, 3


@functools.lru_cache(maxsize=1024)
def _render_codes(codes: bytes) -> np.ndarray:
    grid, visible = Grid.decode(np.frombuffer(codes, np.uint8).reshape(VIEW_SIZE, VIEW_SIZE, 3))
    return np.pad(grid.render(TILE_SIZE, AGENT_CELL, UP, visible), ((0, 1), (0, 1), (0, 0)))


class GridPixels(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Draws the partial view, with the tile under the agent, which MiniGrid's own wrapper hides."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self.observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self._world = cast(MiniGridEnv, env.unwrapped)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._render_observation(observation), info | {"is_success": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        tile = self._world.grid.get(*self._world.agent_pos)
        success = tile is not None and tile.type == "goal"
        return self._render_observation(observation), reward, terminated, truncated, info | {"is_success": success}

    def render_goal(self, heading: int | None = None) -> np.ndarray:
        """What the agent sees on the green tile: by default facing east, or south if it cannot arrive that way."""
        world = self._world
        pose = world.agent_pos, world.agent_dir
        cell = next(i for i, tile in enumerate(world.grid.grid) if tile is not None and tile.type == "goal")
        if heading is None:
            heading = EAST if world.grid.grid[cell - 1] is None else SOUTH
        world.agent_pos, world.agent_dir = (cell % world.width, cell // world.width), heading
        image = self._render_observation(world.gen_obs())
        world.agent_pos, world.agent_dir = pose
        return image

    def _render_observation(self, observation: dict[str, Any]) -> np.ndarray:
        codes = observation["image"]
        if (tile := self._world.grid.get(*self._world.agent_pos)) is not None:
            codes[AGENT_CELL] = tile.encode()
        return _render_codes(codes.tobytes()).copy()


def _render_goal_facing_east(env: GridPixels) -> np.ndarray:
    return env.render_goal(EAST)


def _render_goal_facing_south(env: GridPixels) -> np.ndarray:
    return env.render_goal(SOUTH)


def make_grid(name: str, render_mode: str | None = None, either_heading: bool = False) -> gym.Env:
    """The MiniGrid task ``name`` with its goal picture attached, or with one picture for each way of arriving."""
    check_render_mode(render_mode)
    world = gym.make(f"MiniGrid-{name}-v0", render_mode=render_mode).unwrapped
    alternatives = AnyOf(_render_goal_facing_east, _render_goal_facing_south)
    return GoalImageWrapper(GridPixels(world), alternatives if either_heading else GridPixels.render_goal)
