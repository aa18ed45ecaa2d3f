"""The four agents of Mazzaglia, Verbelen and Dhoedt, "Contrastive Active Inference" (NeurIPS 2021)."""

from functools import partial
from typing import Any, Self

from sb3_caif.agents.keywords import document_agent
from sb3_caif.agents.offline import OfflineAlgorithm
from sb3_caif.data.goals import get_alternatives, list_goals
from sb3_caif.data.sensors import ImageSensor
from sb3_caif.settings import Size, check_value


@document_agent
class ContrastiveAIF(OfflineAlgorithm):
    """Learns to reach the goal in its observations, without rewards and without reconstructing images."""

    algorithm_name = "caif"
    fixed_architecture = {"representation": ("contrast",), "utility": ("temporal", "paper")}

    def retarget(self, goal: Any, updates: int = 800, mask: Any = None) -> Self:
        """Sharpen the actor on a goal, from replay alone. The world model and the environment are left alone.

        :param goal: A picture or vector in any form that a goal wrapper takes, except a function; or a list or an
            ``AnyOf`` of them. Observations still have to carry the goal.
        :param updates: The number of updates. A learning-rate schedule gives its first rate.
        :param mask: As for a goal wrapper. All of replay is searched for the frames that match the goal there.
        """
        updates = check_value("updates", updates, Size)
        if not self._n_updates:
            raise ValueError("retarget() needs a trained world model: call learn() first.")
        if not self.policy.agent.world.is_goal_conditioned:
            raise ValueError("retarget() needs an agent that was built with goal_conditioned=True.")
        codec = self.policy.observations
        first = codec.sensors[codec.goal_keys[0]]
        rank = None if isinstance(first, ImageSensor) else len(first.space.shape)
        goals = [codec.read_user_goal(one, mask) for part in get_alternatives(goal) for one in list_goals(part, rank)]
        if not goals:
            raise ValueError("retarget() needs a goal.")
        rates = self._get_rates(at_start=True)
        self._record_terms(self._run_learner(partial(self._learner.retarget, goals=goals), updates, rates), rates)
        return self


@document_agent
class LikelihoodAIF(OfflineAlgorithm):
    """Reconstructs images, and seeks states that decode to the goal's pixels. It never reads rewards."""

    algorithm_name = "likelihood_aif"
    fixed_architecture = {"world_model": ("rssm",), "representation": ("reconstruction",), "utility": ("likelihood",)}


@document_agent
class ContrastiveDreamer(OfflineAlgorithm):
    """Maximises predicted rewards in a world model learnt by contrast. The environment needs no goal."""

    algorithm_name = "contrastive_dreamer"
    fixed_architecture = {"world_model": ("rssm",), "representation": ("contrast",), "utility": ("reward",)}


@document_agent
class Dreamer(OfflineAlgorithm):
    """Maximises predicted rewards in a world model learnt by reconstruction. The environment needs no goal."""

    algorithm_name = "dreamer"
    fixed_architecture = {"world_model": ("rssm",), "representation": ("reconstruction",), "utility": ("reward",)}


AGENTS = (ContrastiveAIF, LikelihoodAIF, ContrastiveDreamer, Dreamer)
