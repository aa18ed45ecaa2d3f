"""Learn Empty-6x6 from its goal picture, then save the agent and a GIF of it beside that picture."""

import sys
from pathlib import Path

import gymnasium as gym

from sb3_caif import ContrastiveAIF, analysis

OUTPUT_DIRECTORY = Path("demo")

env = gym.wrappers.RecordEpisodeStatistics(gym.make("caif/MiniGrid-Empty-6x6-v0"), stats_key="statistics")
model = ContrastiveAIF("CnnPolicy", env, seed=0).learn(6000, progress_bar=True)
model.save(OUTPUT_DIRECTORY / "agent.zip")

episode = analysis.record_episode(model, env, seed=0)
analysis.save_gif(OUTPUT_DIRECTORY / "agent.gif", [episode.goal], episode.frames, fps=3)
score = env.return_queue[-1]
print(f"Score: {score:.3f} (the shortest path scores 0.956)")
print(f"Saved {OUTPUT_DIRECTORY / 'agent.zip'} and {OUTPUT_DIRECTORY / 'agent.gif'} (the goal, and the agent's view)")
if score < 0.9:
    sys.exit("The agent did not reach the goal by a short path.")
