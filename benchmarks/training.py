"""The one training loop: it trains an agent on a task, and evaluates it along the way."""

import time

import numpy as np
from agents import AGENTS, OFFLINE_UPDATES, WithoutGoal
from results import Row
from stable_baselines3.common.callbacks import BaseCallback
from tasks import TASKS

from sb3_caif import ContrastiveAIF, analysis

EVALUATION_SEED = 9000


def evaluate(model, env, task, assesses_arrival=False):
    """The task's metric over deterministic episodes. With ``assesses_arrival``, also the balanced agreement."""
    scores, verdicts = [], []
    for episode in range(task.episode_count):
        observation, state, rewards, successes, is_done = (
            env.reset(seed=EVALUATION_SEED + episode)[0],
            None,
            [],
            [],
            False,
        )
        while not is_done:
            action, state = model.predict(observation, state, np.array([not rewards]), deterministic=True)
            observation, reward, terminated, truncated, info = env.step(action[()])
            rewards.append(reward)
            successes.append(bool(info.get("is_success", info.get("success"))))
            if assesses_arrival:
                verdicts.append((successes[-1], model.is_goal_reached(observation)))
            is_done = terminated or truncated
        scores.append({"return": sum(rewards), "success": successes[-1], "arrival": any(successes)}[task.metric])
    metrics = {task.metric: np.mean(scores)}
    if len({truth for truth, _ in verdicts}) == 2:
        truth, verdict = np.array(verdicts).T
        metrics["agreement"] = (verdict[truth].mean() + 1 - verdict[~truth].mean()) / 2
    return metrics


class Evaluator(BaseCallback):
    """Records rows at intervals. Its clock is the process's CPU time, and stops during evaluations."""

    def __init__(self, task_name, agent_name, seed, env, stop_score=None):
        super().__init__()
        self.key, self.task, self.env, self.stop_score = (
            (task_name, agent_name, seed),
            TASKS[task_name],
            env,
            stop_score,
        )
        self.rows, self.start_time, self.next_step = [], time.process_time(), self.task.get_interval()

    def record(self, model, is_last):
        seconds = time.process_time() - self.start_time
        assesses_arrival = is_last and self.task.metric != "return" and isinstance(model, ContrastiveAIF)
        metrics = evaluate(model, self.env, self.task, assesses_arrival) | {"seconds": seconds}
        self.rows += [Row(*self.key, model.num_timesteps, name, value) for name, value in metrics.items()]
        self.start_time = time.process_time() - seconds
        return metrics[self.task.metric]

    def _on_step(self):
        if not self.next_step <= self.num_timesteps < self.model._total_timesteps:
            return True
        self.next_step += self.task.get_interval()
        score = self.record(self.model, is_last=False)
        return self.stop_score is None or score < self.stop_score


def train_and_evaluate(task_name, agent_name, seed, steps=None, gif_path=None):
    """The rows of one run. The peers that use rewards are run until they solve the task, for the time that takes."""
    task = TASKS[task_name]
    env, evaluation_env = task.make_env(), (task.make_evaluation_env or task.make_env)()
    model, is_peer = AGENTS[agent_name](task, env, seed), agent_name in ("ppo", "sac-her")
    evaluation_env = WithoutGoal(evaluation_env) if agent_name == "ppo" else evaluation_env
    evaluator = Evaluator(task_name, agent_name, seed, evaluation_env, task.solved_score if is_peer else None)
    if agent_name == "caif-offline":
        model.learn_offline(OFFLINE_UPDATES)
    else:
        model.learn(steps or task.steps * (10 if is_peer else 1), evaluator)
    if not evaluator.rows or evaluator.rows[-1].steps != model.num_timesteps:
        evaluator.record(model, is_last=True)
    if gif_path:
        episodes = [analysis.record_episode(model, evaluation_env, EVALUATION_SEED + index) for index in range(3)]
        frames = np.concatenate([episode.frames for episode in episodes])
        analysis.save_gif(gif_path, [episodes[0].goal], frames)
    if agent_name == "caif" and task.compares_planning:
        model.planning = True
        score = evaluate(model, evaluation_env, task)[task.metric]
        evaluator.rows.append(Row(task_name, "caif-planning", seed, model.num_timesteps, task.metric, score))
    env.close()
    evaluation_env.close()
    return evaluator.rows
