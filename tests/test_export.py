"""The ONNX graph against ``predict``, over whole episodes."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import IMAGE, VECTOR, Noise, make_goal_env, make_small_agent
from test_any_goal import Corridor
from test_sensors import LEFT, ROBOT

from sb3_caif import AnyOf, GoalImageWrapper, GoalVectorWrapper

BOX = spaces.Box(-2, 5, (2,))
CAMERA = spaces.Box(0, 255, (120, 160, 3), np.uint8)
CASES = {
    "cycles of discrete actions": lambda: (GoalVectorWrapper(Corridor(), AnyOf(*Corridor.cells[[0, 6]])), {}),
    "robot with a mask and limits": lambda: (
        GoalImageWrapper(Noise(ROBOT, BOX), IMAGE.sample(), key="scene", mask=LEFT),
        {"max_action_change": 1},
    ),
    "rssm": lambda: (make_goal_env(action_space=BOX), {"variant": "caif_rssm"}),
    "rewards": lambda: (Noise(VECTOR, spaces.MultiDiscrete([2, 3], start=[1, 0])), {"variant": "dreamer"}),
}


def assert_same_episode(model, env, path, complete=dict):
    session, observation, state = onnxruntime.InferenceSession(path), env.reset(seed=0)[0], None
    names, graph_state = (
        [one.name for one in session.get_inputs()],
        np.zeros(session.get_inputs()[-1].shape, np.float32),
    )
    for _ in range(25):
        observation = complete(observation if isinstance(observation, dict) else {"observation": observation})
        inputs = {name: np.asarray(observation[name]) for name in names[:-1]}
        graph_action, graph_state, *arrival = session.run(None, inputs | {"state": graph_state})
        action, state = model.predict(observation, state, state is None, deterministic=True)
        np.testing.assert_allclose(graph_action, action, atol=1e-4)
        if "desired_goal" in observation:
            assert arrival[0] == model.is_goal_reached(observation)
            assert arrival[1] == pytest.approx(model.estimate_steps_to_goal(observation), rel=1e-2)
        observation = env.step(action[()])[0]


@pytest.mark.parametrize("case", CASES)
def test_the_graph_acts_as_predict_does(case, tmp_path):
    env, keywords = CASES[case]()
    model = make_small_agent(env, **keywords).learn(48)
    model.save(tmp_path / "agent")
    type(model).load(tmp_path / "agent").export(tmp_path / "agent.onnx")
    assert_same_episode(model, env, tmp_path / "agent.onnx")


def test_the_graph_crops_and_resizes_the_cameras_own_frames(tmp_path):
    goal = CAMERA.sample()
    model = make_small_agent(GoalImageWrapper(Noise(CAMERA, BOX), goal, size=40, crop=(20, 0, 140, 120))).learn(48)
    model.export(tmp_path / "agent.onnx")
    assert_same_episode(model, Noise(CAMERA, BOX), tmp_path / "agent.onnx", lambda one: one | {"desired_goal": goal})
