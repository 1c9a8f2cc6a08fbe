"""A support agent that works in Chinese. 中文客服示例。

    python examples/chinese.py [MODEL]

With no model, verdicts are quoted and no key is needed. With the extra `local` installed, `zh_mode`
matches by meaning with a multilingual embedder; without it, by keywords.
"""

import argparse
import asyncio

from taskmem import AssistantMessage, OpenAIChatClient, SystemMessage, TaskMem, UserMessage, Verdict

ATTEMPTS = [
    (
        "快递显示已签收，可是我没有收到包裹。",
        "请您再耐心等几天。",
        Verdict(False, 0.0, "先查询签收人和代收点，再联系快递员核实。"),
    ),
    (
        "我没有收到包裹，物流却显示已签收。",
        "我查到包裹在小区驿站，已把取件码发给您。",
        Verdict(True, 1.0, "告诉用户包裹在哪里，并提供取件码。"),
    ),
    (
        "怎么开电子发票？",
        "请在订单详情页点击“申请开票”。",
        Verdict(True, 1.0, "直接说明开票入口。"),
    ),
]


async def main(model: str | None) -> None:
    chat = OpenAIChatClient(model=model) if model else None
    async with TaskMem(zh_mode=True, chat_client=chat) as memory:
        for question, reply, verdict in ATTEMPTS:
            await memory.add_messages([UserMessage(question), AssistantMessage(reply)], verdict=verdict)

        request = [SystemMessage("你是一家网店的客服。"), UserMessage("快递显示已签收，但我根本没收到包裹！")]
        augmented = await memory.retrieval_update(request)
        print(augmented[0].content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    asyncio.run(main(parser.parse_args().model))
