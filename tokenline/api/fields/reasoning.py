"""The fields that control reasoning, in the spellings of the servers that clients come from."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenline.api.body import Body, expecting
from tokenline.errors import BadRequestError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit

_SAME = "Another name for reasoning_budget."


class BudgetFields(Body):
    """A limit on the tokens of reasoning."""

    reasoning_budget: Budget | None = Field(
        None, description="After this many tokens, the reasoning is closed. -1 is no limit."
    )
    thinking_token_budget: Budget | None = Field(None, description=_SAME)  # vLLM
    thinking_budget_tokens: Budget | None = Field(None, description=_SAME)  # llama.cpp
    reasoning_budget_tokens: Budget | None = Field(None, description=_SAME)  # llama.cpp
    thinking_budget: Budget | None = Field(None, description=_SAME)  # Qwen's own API

    def budget(self, others: dict[str, int | None] | None = None) -> int | None:
        """`others` are more fields that may give it, by name."""
        given = {name: getattr(self, name) for name in BudgetFields.model_fields} | (others or {})
        budget: int | None = _agreed(given)
        return None if budget == -1 else budget


class Reasoning(Body):
    """OpenRouter's object."""

    accepted = ("summary",)

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Budget | None = None
    exclude: bool = False


class Thinking(Body):
    """Anthropic's object, which DeepSeek and LiteLLM send to OpenAI's routes too."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Budget | None = None


class ReasoningFields(BudgetFields):
    """Whether the model reasons, how hard, and for how long."""

    reasoning_effort: Effort | None = None
    thinking: Annotated[
        bool | Thinking | None,
        expecting('true, false or {"type": "enabled" or "disabled", "budget_tokens": ...}'),
    ] = Field(None, description="Turns reasoning on or off.")
    enable_thinking: bool | None = Field(None, description="Another name for thinking.")
    reasoning: Reasoning = Reasoning.model_construct()
    include_reasoning: bool = Field(True, description="If false, the reasoning is not sent.")

    def reasoning_fields(self) -> dict[str, Any]:
        """Return these fields as arguments for `build_request`."""
        reasoning, thinking = self.reasoning, self.thinking
        is_on = thinking.type != "disabled" if isinstance(thinking, Thinking) else thinking
        budget = thinking.budget_tokens if isinstance(thinking, Thinking) else None
        switches = {
            "thinking": is_on,
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": reasoning.enabled,
        }
        efforts = {"reasoning_effort": self.reasoning_effort, "reasoning.effort": reasoning.effort}
        budgets = {"thinking.budget_tokens": budget, "reasoning.max_tokens": reasoning.max_tokens}
        return {
            "thinking": _agreed(switches),
            "reasoning_effort": _agreed(efforts),
            "reasoning_budget": self.budget(budgets),
            "include_reasoning": self.include_reasoning and not reasoning.exclude,
        }


def _agreed(spellings: dict[str, Any]) -> Any:
    """The value that these fields have, or None if none is set."""
    names = {value: name for name, value in spellings.items() if value is not None}
    if len(names) > 1:
        first, second, *_ = names.values()
        message = f"{first} and {second} mean the same, but have different values"
        raise BadRequestError(message, param=second)
    return next(iter(names), None)
