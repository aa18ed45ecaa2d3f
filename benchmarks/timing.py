"""Timings of each interface, on one thread. The sides of a comparison take turns, so they share the machine's state."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from environments import make_clutter
from gymnasium import spaces
from results import Row
from tasks import TASKS
from training import evaluate

from sb3_caif import ContrastiveAIF, GoalImageWrapper, analysis, load_hyperparams

CONTROL_RATE = 30  # Hz
RSSM = {"policy_kwargs": {"world_model": "rssm"}}


class Camera(gym.Env):
    """Frames that never repeat and cost almost nothing to draw."""

    def __init__(self, height=64, width=64, is_discrete=False):
        self.observation_space = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.action_space = spaces.Discrete(7) if is_discrete else spaces.Box(-1, 1, (2,))
        self.frame, self.step_count = self.observation_space.sample(), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.frame.copy(), {}

    def step(self, action):
        self.step_count += 1
        self.frame[self.np_random.integers(len(self.frame))] = self.np_random.integers(256, size=3)
        return self.frame.copy(), 0.0, False, self.step_count % 100 == 0, {}


def make_filled_agent(camera, step_count=1000, **keywords):
    """An agent whose next update trains every network."""
    env = GoalImageWrapper(camera, camera.observation_space.sample())
    model = ContrastiveAIF(
        env=env, **{"policy": "CnnPolicy", "seed": 0} | keywords | {"gradient_steps": 0, "train_freq": 16}
    )
    model.world_head_start = 0
    model.learn(step_count).train(5)
    return model


def time_calls(task, calls, repeat_count, divisor=1):
    """The median time of each named call."""
    seconds = {name: [] for name in calls}
    for _ in range(repeat_count):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return [Row(task, name, 0, 0, "ms", 1000 * np.median(values) / divisor) for name, values in seconds.items()]


def time_updates():
    for kind, is_discrete in (("continuous", False), ("discrete", True)):
        models = {
            name: make_filled_agent(Camera(is_discrete=is_discrete), **keywords)
            for name, keywords in (("caif", {}), ("caif-rssm", RSSM))
        }
        yield from time_calls(
            f"update, {kind} actions", {name: partial(one.train, 50) for name, one in models.items()}, 3, 50
        )


def time_camera_sizes():
    models = {
        f"caif at {width}x{height}": make_filled_agent(Camera(height, width))
        for height, width in ((64, 64), (480, 640))
    }
    yield from time_calls("update, by camera", {name: partial(one.train, 50) for name, one in models.items()}, 3, 50)
    for name, model in models.items():
        size = model.replay_buffer.pool.record.itemsize + model._learner.sampler.reader.get_bytes_per_frame()
        yield Row("replay per step", name, 0, 0, "bytes", size)


def time_predict():
    import onnxruntime
    from sb3_contrib import RecurrentPPO

    ours, peer = make_filled_agent(Camera()), RecurrentPPO("CnnLstmPolicy", Camera(), device="cpu")
    ours.num_timesteps = 1
    for count in (64, 1):
        frames, goals = np.random.default_rng(0).integers(256, size=(2, count, 64, 64, 3), dtype=np.uint8)
        inputs = {"caif": (ours, {"observation": frames, "desired_goal": goals}), "recurrent-ppo": (peer, frames)}
        calls = {
            name: partial(model.predict, observation, model.predict(observation)[1], np.zeros(count, bool), True)
            for name, (model, observation) in inputs.items()
        }
        yield from time_calls(f"predict, batch {count}", calls, 300)
    with tempfile.TemporaryDirectory() as directory:
        yield from time_calls("export", {"caif": partial(ours.export, path := Path(directory, "agent.onnx"))}, 1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
    feed = {
        "observation": frames[0],
        "desired_goal": goals[0],
        "state": np.zeros(session.get_inputs()[-1].shape, np.float32),
    }
    yield from time_calls("ONNX step", {"caif": partial(session.run, None, feed)}, 1000)


def time_replay_sizes():
    """Each interface whose work could grow with replay, at two sizes."""
    rng = np.random.default_rng(0)

    def generate_episodes(count):
        for _ in range(count):
            yield {
                "observations": rng.integers(256, size=(101, 64, 64, 3), dtype=np.uint8),
                "actions": rng.uniform(-1, 1, (100, 2)),
            }

    for step_count in (5000, 50_000):
        name, models = f"caif at {step_count:,} steps", []
        load = partial(
            ContrastiveAIF.from_dataset,
            "CnnPolicy",
            generate_episodes(step_count // 100),
            action_space=Camera().action_space,
        )
        yield from time_calls("from_dataset", {name: lambda load=load, models=models: models.append(load())}, 1)
        (model,), goal = models, Camera().frame
        model.learn_offline(250)
        with tempfile.TemporaryDirectory() as directory:
            agent_path, replay_path = Path(directory, "agent.zip"), Path(directory, "replay.pkl")
            calls = {
                "learn_offline, 50 updates": partial(model.learn_offline, 50),
                "best_matches": partial(analysis.best_matches, model, goal),
                "save": partial(model.save, agent_path),
                "load": partial(ContrastiveAIF.load, agent_path),
                "save_replay_buffer": partial(model.save_replay_buffer, replay_path),
                "load_replay_buffer": partial(model.load_replay_buffer, replay_path),
            }
            for task, call in calls.items():
                yield from time_calls(task, {name: call}, 1)


def time_import():
    commands = {name: [sys.executable, "-c", f"import {name}"] for name in ("sb3_caif", "stable_baselines3")}
    return time_calls(
        "import", {name: partial(subprocess.run, command, check=True) for name, command in commands.items()}, 3
    )


class Paced(gym.Wrapper):
    """Takes a step at each tick of a clock, and notes how late the agent's action is for it."""

    def __init__(self, env):
        super().__init__(env)
        self.delays, self.tick = [], None

    def step(self, action):
        self.tick = (self.tick or time.perf_counter()) + 1 / CONTROL_RATE
        time.sleep(max(0, self.tick - time.perf_counter()))
        self.delays.append(time.perf_counter() - self.tick)
        self.tick += max(0, self.delays[-1] - 0.01)  # a late step does not make the next ones late
        return self.env.step(action)


def time_live_training():
    env = Paced(make_clutter())
    model = ContrastiveAIF("CnnPolicy", env, background_training=True, seed=201).learn(3000)
    yield Row(
        "30 Hz while training",
        "caif",
        201,
        3000,
        "share of steps within 10 ms",
        np.mean(np.less(env.delays[1000:], 0.01)),
    )
    yield Row(
        "30 Hz while training",
        "caif",
        201,
        3000,
        "success",
        evaluate(model, make_clutter(), TASKS["clutter"])["success"],
    )


def time_cuda():
    """``train`` waits for the GPU when it reads the losses."""
    presets = {"default": {}, "rssm": RSSM, "paper": load_hyperparams("caif", "caif/Reacher-Easy-v0", "paper")}
    for name, keywords in presets.items() if th.cuda.is_available() else ():
        models = {
            f"caif, {mode}": make_filled_agent(
                Camera(), **keywords | {"device": "cuda", "cuda_graph": mode == "captured"}
            )
            for mode in ("eager", "captured")
        }
        yield from time_calls(
            f"CUDA update, {name}", {mode: partial(one.train, 50) for mode, one in models.items()}, 3, 50
        )


TIMINGS = {
    "updates": time_updates,
    "camera-sizes": time_camera_sizes,
    "predict": time_predict,
    "replay-sizes": time_replay_sizes,
    "import": time_import,
    "live-training": time_live_training,
    "cuda": time_cuda,
}
