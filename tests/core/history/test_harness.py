"""What a coding agent's harness puts into the user's turn is neither stored nor matched on."""

import pytest
from fixtures import assistant, call, result, system, user

from taskmem import OpenAIChatClient

REQUEST = "Bump the Postgres driver."
LESSON = "Regenerate the lock file."
RULES = " ".join(f"Keep folder {n} tidy and documented." for n in range(20))
REMINDER = f"<system-reminder>\n{RULES}\n</system-reminder>"


def texts(*parts):
    return user([{"type": "text", "text": part} for part in parts])


OPENINGS = {
    "part before": lambda words: [texts(REMINDER, words)],
    "same text": lambda words: [user(f"{REMINDER}{words} {REMINDER}")],
    "own message": lambda words: [user(f"<user_instructions>{RULES}</user_instructions>"), user(words)],
    "notices": lambda words: [
        texts("[Request interrupted by user]", f"# AGENTS.md instructions {RULES}", words)
    ],
    "cursor": lambda words: [user(f"<user_info>{RULES}</user_info>\n<user_query>\n{words}\n</user_query>")],
    "editor": lambda words: [
        user(f"# Context from my IDE setup:\n{RULES}\n## My request for Codex:\n{words}")
    ],
    "gemini": lambda words: [{"role": "user", "parts": [{"text": REMINDER}, {"text": words}]}],
}


@pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)
async def test_only_the_users_words_decide_what_is_recalled(memory, opening):
    recorded = await memory.add_messages(
        [*opening(REQUEST), assistant("Edited it.")], verdict=(False, 0, LESSON)
    )
    assert (await memory.episode(recorded.episode_id)).messages[0].content == REQUEST
    assert not (await memory.recall(opening("Make our footer logo bigger."))).text
    sent = str(await memory.retrieval_update(opening(REQUEST), placement="end"))
    assert LESSON in sent and RULES in sent


@pytest.mark.parametrize(
    "text",
    [
        "Why is <system-reminder>this</system-reminder> printed?",
        "Rate this CV:\n<skill>Python</skill>",
        "<order>17, shipped</order>\n<user_query>Where is it?</user_query>",
        "<user_instructions>Refund order 17.</user_instructions>",
    ],
)
async def test_a_users_or_an_applications_own_tags_stay(memory, text):
    recorded = await memory.add_messages([user(text), assistant("OK.")])
    assert (await memory.episode(recorded.episode_id)).messages[0].content == text


async def test_a_reminder_after_a_result_is_no_new_request(memory):
    history = [user(REQUEST), call("read"), result("Found."), user(REMINDER), assistant("Done.")]
    step = await memory.get((await memory.add_messages(history)).step_ids[-1])
    assert (step.request, step.observation) == (REQUEST, "Found.")


async def test_claude_codes_billing_line_is_no_part_of_its_instructions(memory):
    prompt = system(
        [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: v=1;", "Be brief.")]
    )
    recorded = await memory.add_messages([prompt, user(REQUEST), assistant("Done.")])
    assert (await memory.episode(recorded.episode_id)).messages[0].content == "Be brief."


async def test_a_skills_name_and_arguments_are_the_request(memory):
    tags = {"message": "review", "name": "/review", "args": "the tax code"}
    called = "\n".join(f"<command-{tag}>{text}</command-{tag}>" for tag, text in tags.items())
    recorded = await memory.add_messages(
        [texts(called, "Base directory for this skill: /x"), assistant("OK.")]
    )
    assert (await memory.get(recorded.step_ids[0])).task == "/review the tax code"


async def test_a_chat_client_sends_the_whole_text(llm):
    async with OpenAIChatClient("m", client_kwargs=llm.client_kwargs) as chat:
        await chat.create([user(f"{REMINDER}\n{REQUEST}")])
    assert llm.requests[0]["messages"] == [user(f"{REMINDER}\n{REQUEST}")]
