"""evofabric's arm of the learning benchmark, for the peer's interpreter: JOB_FILE RESULT_FILE."""

import asyncio
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

os.environ["ANONYMIZED_TELEMETRY"] = "False"

from _replies import Replies
from evofabric.core.clients import ChatClientBase, SentenceTransformerEmbed
from evofabric.core.mem import TASK_SUMMARY_PROMPT_EN, TaskMem
from evofabric.core.typing import AssistantMessage, LLMChatResponse, UserMessage
from evofabric.core.vectorstore import ChromaDB


async def advise(job: dict[str, Any], folder: str) -> dict[str, Any]:
    """Store the attempts, then return the text that each test message is given."""
    replies = Replies(**job["endpoint"])
    verdicts = {attempt["text"]: attempt["verdict"] for attempt in job["attempts"]}
    endings: list[str] = []

    class Chat(ChatClientBase):
        async def create_on_stream(self, messages: list[Any], **_: Any) -> AsyncIterator[LLMChatResponse]:
            plain = [{"role": message.role, "content": message.content} for message in messages]
            reply = await replies.ask(plain, max_tokens=job["max_tokens"])
            endings.append(reply["finish_reason"])
            yield LLMChatResponse(content=reply["content"])

    async def critic(messages: list[Any]) -> tuple[bool, float, str]:
        return tuple(verdicts[messages[0].content])

    embed = SentenceTransformerEmbed(device="cpu", model=job["embedder"])
    store = ChromaDB(
        collection_name="attempts", persist_directory=folder, embedding=embed, top_k=job["top_k"]
    )
    memory = TaskMem(
        zh_mode=False,
        vectorstore=store,
        chat_client=Chat(),
        user_summary_prompt=TASK_SUMMARY_PROMPT_EN,
        eval_fuc=critic,
    )
    # It embeds a history as one text, so the shared system prompt would only blur its matches.
    for attempt in job["attempts"]:
        await memory.add_messages(
            [UserMessage(content=attempt["text"]), AssistantMessage(content=attempt["answer"])]
        )
    prompts = await asyncio.gather(*(memory.retrieval_update([UserMessage(content=t)]) for t in job["tests"]))
    await replies.aclose()
    if len(endings) != len(prompts):
        sys.exit("Some of evofabric's LLM calls failed. Run again to resume.")
    return {"advice": [prompt[0].content for prompt in prompts], "endings": endings}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as fresh:
        result = asyncio.run(advise(json.loads(Path(sys.argv[1]).read_bytes()), fresh))
    Path(sys.argv[2]).write_text(json.dumps(result), encoding="utf-8")
