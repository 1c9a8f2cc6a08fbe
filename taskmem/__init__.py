"""A memory that stops LLM agents from repeating their mistakes."""

# Names load on first use, so that importing the package costs a hook next to nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from taskmem._backends.anthropic_chat import AnthropicChatClient
    from taskmem._backends.chroma.store import ChromaDB
    from taskmem._backends.local_chat import LocalChat
    from taskmem._backends.openai_chat import OpenAIChatClient
    from taskmem._backends.openai_embed import OpenAIEmbed
    from taskmem._backends.sentence_embed import SentenceTransformerEmbed
    from taskmem._condense.condenser import Condensation, Condenser
    from taskmem._core.errors import (
        ContextError,
        InputError,
        ModelError,
        NotFoundError,
        StoreError,
        TaskMemError,
        TaskMemWarning,
    )
    from taskmem._core.model.messages import (
        AssistantMessage,
        ChatStreamChunk,
        LLMChatResponse,
        StateMessage,
        SystemMessage,
        ToolCall,
        ToolMessage,
        UserMessage,
    )
    from taskmem._core.model.policy import Policy
    from taskmem._core.model.protocols import ChatClient, Embedder
    from taskmem._core.model.records import (
        Checked,
        Considered,
        Episode,
        Erased,
        Learned,
        Maintained,
        Note,
        Provenance,
        Recall,
        Recorded,
        Rule,
        RuleChange,
        Step,
        Version,
    )
    from taskmem._core.model.tools import read_result
    from taskmem._core.model.verdict import Verdict
    from taskmem._lab.evaluate import Evaluation, evaluate
    from taskmem._lab.evolve import Evolution, evolve
    from taskmem._memory import TaskMem
    from taskmem.integrations._blocking import blocking
    from taskmem.integrations._wrapper import with_memory
    from taskmem.prompts import TASK_SUMMARY_PROMPT_EN, TASK_SUMMARY_PROMPT_ZH

__all__ = [
    "TASK_SUMMARY_PROMPT_EN",
    "TASK_SUMMARY_PROMPT_ZH",
    "AnthropicChatClient",
    "AssistantMessage",
    "ChatClient",
    "ChatStreamChunk",
    "Checked",
    "ChromaDB",
    "Condensation",
    "Condenser",
    "Considered",
    "ContextError",
    "Embedder",
    "Episode",
    "Erased",
    "Evaluation",
    "Evolution",
    "InputError",
    "LLMChatResponse",
    "Learned",
    "LocalChat",
    "Maintained",
    "ModelError",
    "NotFoundError",
    "Note",
    "OpenAIChatClient",
    "OpenAIEmbed",
    "Policy",
    "Provenance",
    "Recall",
    "Recorded",
    "Rule",
    "RuleChange",
    "SentenceTransformerEmbed",
    "StateMessage",
    "Step",
    "StoreError",
    "SystemMessage",
    "TaskMem",
    "TaskMemError",
    "TaskMemWarning",
    "ToolCall",
    "ToolMessage",
    "UserMessage",
    "Verdict",
    "Version",
    "blocking",
    "evaluate",
    "evolve",
    "read_result",
    "with_memory",
]

_HOMES = {
    "AnthropicChatClient": "_backends.anthropic_chat",
    "AssistantMessage": "_core.model.messages",
    "ChatClient": "_core.model.protocols",
    "ChatStreamChunk": "_core.model.messages",
    "Checked": "_core.model.records",
    "ChromaDB": "_backends.chroma.store",
    "Condensation": "_condense.condenser",
    "Condenser": "_condense.condenser",
    "Considered": "_core.model.records",
    "ContextError": "_core.errors",
    "Embedder": "_core.model.protocols",
    "Episode": "_core.model.records",
    "Erased": "_core.model.records",
    "Evaluation": "_lab.evaluate",
    "Evolution": "_lab.evolve",
    "InputError": "_core.errors",
    "LLMChatResponse": "_core.model.messages",
    "Learned": "_core.model.records",
    "LocalChat": "_backends.local_chat",
    "Maintained": "_core.model.records",
    "ModelError": "_core.errors",
    "NotFoundError": "_core.errors",
    "Note": "_core.model.records",
    "OpenAIChatClient": "_backends.openai_chat",
    "OpenAIEmbed": "_backends.openai_embed",
    "Policy": "_core.model.policy",
    "Provenance": "_core.model.records",
    "Recall": "_core.model.records",
    "Recorded": "_core.model.records",
    "Rule": "_core.model.records",
    "RuleChange": "_core.model.records",
    "SentenceTransformerEmbed": "_backends.sentence_embed",
    "StateMessage": "_core.model.messages",
    "Step": "_core.model.records",
    "StoreError": "_core.errors",
    "SystemMessage": "_core.model.messages",
    "TASK_SUMMARY_PROMPT_EN": "prompts",
    "TASK_SUMMARY_PROMPT_ZH": "prompts",
    "TaskMem": "_memory",
    "TaskMemError": "_core.errors",
    "TaskMemWarning": "_core.errors",
    "ToolCall": "_core.model.messages",
    "ToolMessage": "_core.model.messages",
    "UserMessage": "_core.model.messages",
    "Verdict": "_core.model.verdict",
    "Version": "_core.model.records",
    "blocking": "integrations._blocking",
    "evaluate": "_lab.evaluate",
    "evolve": "_lab.evolve",
    "read_result": "_core.model.tools",
    "with_memory": "integrations._wrapper",
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # Type checkers would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'taskmem' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"taskmem.{_HOMES[name]}"), name)
        return value
