"""Phone support in the full form: an explicit store, embedder and chat client, and a custom LLM critic.

    python examples/phone_support.py MODEL

The model is reached at OPENAI_BASE_URL with OPENAI_API_KEY. Nothing is left on disk.
"""

import argparse
import asyncio
import json
import tempfile

from taskmem import (
    TASK_SUMMARY_PROMPT_EN,
    AssistantMessage,
    ChromaDB,
    LLMChatResponse,
    OpenAIChatClient,
    SentenceTransformerEmbed,
    StateMessage,
    TaskMem,
    UserMessage,
)

COMPLAINT = "My phone suddenly lost its network connection."
ATTEMPTS = [
    "I'm so sorry to hear that. Don't worry, these things happen to everyone.",
    "Open the wireless settings, check that airplane mode is off, and turn mobile data off and on.",
]
QUESTION = """A customer wrote: {complaint}
Support replied: {reply}

A good reply gives the customer something to try. A reply that only offers sympathy is bad.
Answer in JSON with the keys "good" (true or false) and "advice" (one sentence on what support should do)."""


async def main(model: str, folder: str) -> None:
    chat = OpenAIChatClient(model=model, stream=False)
    embed = SentenceTransformerEmbed(device="cpu", model="sentence-transformers/all-MiniLM-L6-v2")
    store = ChromaDB(collection_name="support", persist_directory=folder, embedding=embed, top_k=2)

    async def critic(messages: list[StateMessage]) -> tuple[bool, float, str]:
        """If this raises, say on a reply that isn't JSON, the step is stored unjudged, with a warning."""
        question = QUESTION.format(complaint=messages[0].content, reply=messages[-1].content)
        text = ""
        async for event in chat.create_on_stream([UserMessage(content=question)]):
            if isinstance(event, LLMChatResponse):
                text = event.content
        answer = json.loads(text[text.index("{") : text.rindex("}") + 1])
        return answer["good"], float(answer["good"]), answer["advice"]

    memory = TaskMem(
        zh_mode=False,
        vectorstore=store,
        chat_client=chat,
        user_summary_prompt=TASK_SUMMARY_PROMPT_EN,
        eval_func=critic,
    )
    async with chat, memory:
        for reply in ATTEMPTS:
            added = await memory.add_messages(
                [UserMessage(content=COMPLAINT), AssistantMessage(content=reply)]
            )
            step = await memory.get(added.step_ids[0])
            print(f"{reply}\n  {step.verdict}\n")

        augmented = await memory.retrieval_update([UserMessage(content="I can't get online on my phone.")])
        print(augmented[0].content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(parser.parse_args().model, scratch))
