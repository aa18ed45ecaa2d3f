"""Each world-model agent's keywords and defaults, for its ``help``."""

from typing import Any

from sb3_caif.agents.base import WorldModelAlgorithm
from sb3_caif.models.base import WORLD_MODELS
from sb3_caif.sb3.documentation import describe_keywords, document_keywords, format_keywords
from sb3_caif.settings import Default, get_defaults


def describe_agent(agent: type[WorldModelAlgorithm], **policy_kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """``describe_keywords`` for the constructor's keywords and for the keys of ``policy_kwargs``."""
    architecture = agent.policy_aliases["MlpPolicy"].resolve_architecture(agent.complete_policy_kwargs(policy_kwargs))  # type: ignore[attr-defined]
    model = WORLD_MODELS[architecture["world_model"]]
    discrete, continuous = (
        get_defaults(model.settings_type, is_continuous) | model.select_defaults(architecture, is_continuous)
        for is_continuous in (False, True)
    )
    settings = {name: Default(value, continuous[name]) for name, value in discrete.items()}
    parts, keys = model.get_parts(architecture), {name: Default(value) for name, value in architecture.items()}
    return describe_keywords(model.settings_type, parts, settings), describe_keywords(
        model.architecture_type, parts, keys
    )


def document_agent[Agent: type[WorldModelAlgorithm]](agent: Agent) -> Agent:
    """Show the agent's keywords in its signature and its docstring."""
    settings, architecture = describe_agent(agent)
    appendix = f"The keys of policy_kwargs:\n\n{format_keywords(architecture, '- ')}"
    rssm_settings, rssm_architecture = describe_agent(agent, world_model="rssm")
    if rssm_architecture != architecture:
        appendix += f"\n\nWith world_model='rssm', the keywords:\n\n{format_keywords(rssm_settings, '- ')}"
        appendix += f"\n\nAnd the keys of policy_kwargs:\n\n{format_keywords(rssm_architecture, '- ')}"
    document_keywords(agent, settings, appendix)
    return agent
