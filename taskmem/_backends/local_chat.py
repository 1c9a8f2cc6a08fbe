"""A Hugging Face chat model that runs in this process."""

import threading
from typing import Any

from anyio import CapacityLimiter, to_thread

from taskmem._backends import hub
from taskmem._backends.arguments import check_model, check_positive
from taskmem._backends.chat import Events, Messages, parsed, response_of, text_with_calls
from taskmem._core.errors import ModelError, missing_extra
from taskmem._core.model.messages import LLMChatResponse, StateMessage
from taskmem._core.runtime.log import describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class LocalChat:
    """An instruction-tuned model, named as on Hugging Face or by its folder. Needs the extra `local`.

    It loads on first use or on `load`, decodes greedily, answers one call at a time in a worker thread,
    and stops at the next token when its call is cancelled. `device` defaults to an accelerator if any.
    """

    def __init__(
        self, model: str = DEFAULT_MODEL, device: str | None = None, *, max_new_tokens: int = 256
    ) -> None:
        check_positive(max_new_tokens=max_new_tokens)
        if not hub.has_local_extra():
            raise missing_extra("local", "LocalChat")
        self.model, self._device, self._max_new_tokens = check_model(model), device, max_new_tokens
        self._loaded: tuple[Any, Any] | None = None
        self._lock = threading.RLock()

    async def load(self) -> None:
        """Download and load the model now, so that no call's deadline is spent on that."""
        await to_thread.run_sync(self._load, abandon_on_cancel=True)

    async def create(self, messages: Messages) -> LLMChatResponse:
        """Return the whole answer. An empty one, or a prompt too long for the model, raises ModelError."""
        # With a limiter of its own, calls waiting their turn cannot take every thread from the store.
        request, stop, own = parsed(messages), threading.Event(), CapacityLimiter(1)
        try:
            return await to_thread.run_sync(self._respond, request, stop, abandon_on_cancel=True, limiter=own)
        except ModelError:
            raise
        except Exception as error:  # The errors of chat templates and of torch have no common base.
            raise ModelError(f"{self.model} could not answer ({describe(error)}).") from error
        finally:
            stop.set()

    async def create_on_stream(self, messages: Messages) -> Events:
        """Yield the whole answer as the only event, as `OpenAIChatClient(stream=False)` does."""
        yield await self.create(messages)

    def _load(self) -> tuple[Any, Any]:
        with self._lock:
            self._loaded = self._loaded or hub.load(self.model, self._read)
            return self._loaded

    def _read(self, source: str, offline: bool) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=offline)
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template, so it is not an instruction-tuned model")
        device = torch.device(self._device or torch.accelerator.current_accelerator(True) or "cpu")
        # Most CPUs only emulate half precision, several times slower.
        dtype = torch.float32 if device.type == "cpu" else "auto"
        network = AutoModelForCausalLM.from_pretrained(source, local_files_only=offline, dtype=dtype)
        return tokenizer, network.to(device).eval()

    def _respond(self, request: list[StateMessage], stop: threading.Event) -> LLMChatResponse:
        import torch

        def cancelled(ids: Any, *_: Any, **__: Any) -> Any:
            return torch.full((len(ids),), stop.is_set(), device=ids.device)

        with self._lock:
            tokenizer, network = self._load()
            if stop.is_set():
                raise ModelError("The call was cancelled while it waited its turn.")
            turns = [{"role": each.role, "content": _plain(each, tokenizer)} for each in request]
            prompt = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
            ).to(network.device)
            length = int(prompt["input_ids"].shape[1])
            window = getattr(network.config, "max_position_embeddings", None) or tokenizer.model_max_length
            if (room := min(self._max_new_tokens, window - length)) <= 0:
                raise ModelError(f"The prompt has {length} tokens; {self.model} reads {window}. Shorten it.")
            ids = network.generate(
                **prompt, max_new_tokens=room, do_sample=False, stopping_criteria=[cancelled]
            )
            written = ids[0, length:].tolist()
            cut_off = len(written) == room and written[-1] not in tokenizer.all_special_ids
            text = tokenizer.decode(written, skip_special_tokens=True)
        return response_of(self.model, text, "length" if cut_off else "stop", length, len(written))


def _plain(message: StateMessage, tokenizer: Any) -> str:
    """Return a chat message as text, with control tokens such as `<|im_end|>` broken up to have no effect."""
    text = text_with_calls(message)
    for token in tokenizer.all_special_tokens:
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text
