"""A long request is matched by its words, wherever they stand in it."""

from random import Random

import pytest

from taskmem import TaskMemWarning

# For each language: the pieces of its idle sentences, and two things that a request may be about.
LANGUAGES = {
    "English": (
        ("My sister|A neighbour|The driver|Our landlord|His friend", " rang| called in| waited| left| wrote"),
        (" at noon.| in May.| on Friday.| last week.| after lunch."),
        ["The boiler leaks and the boiler valve is stuck.", "The piano is flat and a piano key sticks."],
    ),
    "Chinese": (
        ("当天下午|第二天早上|去年五月|上个星期|午饭以后", "他的姐姐|一位邻居|那名司机|我们房东|两个朋友"),
        ("打来电话。|在门口等候。|去了商场。|各自回家。|照常上班。"),
        ["他酒后驾驶货车，酒精含量超标。", "他伪造合同骗取贷款，贷款至今未还。"],
    ),
}


@pytest.mark.filterwarnings("ignore:The embedder cannot read")
@pytest.mark.parametrize("language", LANGUAGES)
async def test_the_subject_in_the_middle_of_a_long_request_decides(make_memory, embedder, language):
    openings, endings, subjects = LANGUAGES[language]
    random, memory = Random(0), make_memory(embedder).scoped("ann")

    def chatter():
        text = ""
        while len(text) < 900:
            text += "".join(random.choice(part.split("|")) for part in (*openings, endings)) + " "
        return text

    for number, subject in enumerate([*subjects, *[""] * 8]):
        request = {"role": "user", "content": f"{chatter()}{subject} {chatter()}"}
        await memory.add_messages([request, {"role": "assistant", "content": f"desk {number}"}], outcome=True)
    for number, subject in enumerate(subjects):
        recall = await memory.recall(f"{chatter()}{subject} {chatter()}")
        assert recall.steps[0].action == f"desk {number}"


async def test_a_foreign_request_draws_a_warning_and_foreign_courtesies_do_not(make_memory, embedder):
    memory = make_memory(embedder)
    await memory.recall("Bonjour! I want to cancel, s'il vous plaît. Merci, je suis très pressé.")
    with pytest.warns(TaskMemWarning, match="cannot read this language"):
        await memory.recall("我想取消明天飞往上海的航班。")
