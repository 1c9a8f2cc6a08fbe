"""The wording that cancels a cue, or says where a sentence belongs."""

from taskmem.integrations._hooks.wording import DONT, THIS_PROJECT, either, one_of, then

_TASKS = one_of("fix, find, add, implement, debug, revert, build an?, create, write an?, make an?")

PASSING = either(
    one_of("for now, right now, just (?:this once|now), this time, see what happens"),
    r"\bfor (?:the moment|today|this (?:one|run|task|step))\b|暂时|这次|先不",
    then(rf"\b(?:{DONT}|not)\b", r"\b(?:yet|until|while I)\b", 40),
)
"""It holds only for the moment."""
UNSURE = either(
    one_of("""maybe, perhaps, probably, possibly, might, may be, could be, not sure, unsure, unclear, unknown,
        whether, undecided, I (?:suspect|wonder|guess), my (?:guess|hunch), hypothesis, likely"""),
    r"\b(?:have|has|could|ca|did)n't (?:\w+ )?(?:decided|f[io]u?nd the|confirm\w*|tell)\b",
    r"^if (?:you|we|the|it|that|this)\b.{0,60}\b(?:is|was|decided?|prefer|like|want)\b|可能|也许|不确定|还没",
)
ASKING = either(
    r"[?？]\W*$(?<!ok\?)(?<!okay\?)(?<!please\?)",
    r"^(?:why(?! it)|how(?! many times)|which|what (?:is|are|do|does|did|was) (?!happening|going on)"
    r"|should (?:we|I)|is|are|does|did|do you)\b",
)
POLITE_ORDER = either(r"^(?:\w+, )?(?:can|could|would|will) you\b", r"\bhow many times\b")
ASSIGNING = either(r"^(?:(?:please|now|can you|could you|and|also) )*" + _TASKS)
"""The user hands over a task. What it says about causes or requirements is about that task."""
SLIP = either(
    one_of("""typo, my (?:mistake|bad|edit|change|last \\w+), your (?:change|edit|last \\w+),
        I (?:made|forgot|missed),
        (?:the|my|that|this) (?:last )?(?:edit|tool call|search|grep|patch|read) (?:failed|didn't)"""),
    r"\bcommand timed out\b",
)
"""A mistake that was made and put right within the session."""
NARRATING = either(
    r"^(?:\w+[,.!] )?(?:now,? |next,? |first,? |then )?(?:let me(?! explain| summari)"
    r"|let's (?:see|check|look|try|run|find|start)|I(?:'ll| will| need to| should|'m going to| want to)"
    r"(?! (?:go with|stick with|use|keep)\b.{0,120}\b(?:because|since)\b))\b",
    r"^(?:still |now |I'm (?:still |now )?)?"
    + one_of(
        "running, checking, looking, working, waiting, investigating, searching, reading, trying, retrying"
    ),
    r"\b(?:I'll|let me|I(?:'ve)? decided to) (?:retry|try|fix|check|look|read|start|re-?run|run)\b"
    r"|\bmoving on\b",
    r"\b\d+ ?(?:of|/) ?\d+ \w+ (?:done|complete|so far)|\b\d+% (?:done|complete)|^(?:progress|status"
    r"|step \d)",
    r"^(?:I(?:'ve| have)? )?(?:also )?"
    + one_of("added, updated, modified, created, edited, changed, deleted, removed, renamed, wrote, pushed"),
    r"\bfiles? (?:were|was|have been) (?:modified|changed|updated|touched|created)\b",
    r"^(?:(?:files? )?(?:changed|modified)|changes|what changed)\b[^:]{0,20}:|^(?:让我|正在|接下来|我来"
    r"|我先)",
)
"""The assistant says what it is doing or has edited."""
HEARTBEAT = either(r"^(?:still \w+ing|working on it|progress\b|status\b|heartbeat\b|waiting (?:for|on))")
"""A turn that opens like this reports on work in progress."""
ECHOING = either(
    "^"
    + one_of("understood, got it(?![:—]), noted, will do, sure, ok, okay, you're (?:\\w+ )?right, agreed"),
    r"^(?:sounds good|good (?:call|choice|idea)|makes sense|好的|明白)",
)
"""The assistant repeats what the user has just said."""
OF_THIS_PROJECT = either(THIS_PROJECT, r"\bthe (?:repo|project|codebase)\b|\bhere\W*$|这个项目|本项目")
NAMES_PROJECT_PARTS = either(
    r"\b(?:our|staging|production|prod)\b|\s[\w.-]+/(?:\W|$|[\w-]+/)",
    r"`(?:make|just|npm run|docker|\./)|\bdocker[ -]compose\b",
)
LEANS_BACK = either(
    r"^(?:\w+,? )?(?:it|this|that|these|those|they)(?:'s| is| was| are| were| happens| happened| fails)\b",
    r"\b(?:do|did|use|using) (?:that|this|it)\b",
)
"""It cannot be understood without the sentence before it."""
CARRIES_ON = either(
    "^" + one_of("it, they, this, that, so, because, otherwise, no, not, only, use, start, instead")
)
"""It completes the sentence before it."""
