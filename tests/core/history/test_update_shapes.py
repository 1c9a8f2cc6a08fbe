"""`retrieval_update` returns messages in the shape that it was given, or says what to do instead."""

import pytest
from pydantic import BaseModel

from taskmem import InputError

NOTE = "Refunds need a receipt."
ASK = "Refund order 17."


class Part(BaseModel):
    text: str


class Content(BaseModel):
    role: str
    parts: list[Part]


class Message(BaseModel):
    role: str
    content: str


def outline(value):
    """The classes and field names in a value, without its texts and the lengths of its lists."""
    if isinstance(value, list):
        return {entry for item in value for entry in outline(item)}
    fields = dict(value) if isinstance(value, dict | BaseModel) else {}
    return {(type(value), *sorted(fields))}.union(*map(outline, fields.values()))


@pytest.mark.parametrize("placement", ["system", "end"])
@pytest.mark.parametrize(
    ("message", "has_system_role"),
    [
        (Content(role="user", parts=[Part(text=ASK)]), False),
        ({"role": "user", "parts": [{"text": ASK}]}, False),
        ({"parts": [ASK]}, False),
        ({"role": "user", "content": [{"text": ASK}]}, False),
        ({"role": "user", "parts": [{"type": "text", "text": ASK}]}, True),
        ({"role": "user", "message": ASK}, True),
        (Message(role="user", content=ASK), True),
        (("user", ASK), True),
    ],
    ids=["gemini", "gemini dict", "gemini texts", "bedrock", "ai sdk", "other field", "object", "tuple"],
)
async def test_advice_comes_in_the_callers_shape(memory, message, has_system_role, placement):
    note = await memory.remember(NOTE, pinned=True)
    sent = await memory.retrieval_update([message], placement=placement)
    assert NOTE in str(sent) and ASK in str(sent) and outline(sent) == outline([message])
    assert len(sent) == 1 + (has_system_role and placement == "system")
    assert await memory.retrieval_update(sent, placement=placement) == sent
    await memory.forget(note.id)
    assert await memory.retrieval_update(sent, placement=placement) == [message]


async def test_pydantic_ais_messages_are_refused_with_the_cure(memory):
    request = pytest.importorskip("pydantic_ai.messages").ModelRequest
    with pytest.raises(InputError, match="MemoryCapability"):
        await memory.retrieval_update([request.user_text_prompt(ASK)])
