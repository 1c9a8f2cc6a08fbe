"""The wording that marks a sentence as worth keeping.

A cue's strength is 3 where the wording says so outright, 2 where it usually means it, and 1 where it may.
Raise `VERSION` with any change to the gate: each note records it.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from taskmem.integrations._hooks import wording as w
from taskmem.integrations._hooks.wording import BE, DONT, FAULT, ORDER, POINTING, WHY, either, one_of, then

VERSION = "1"

Topic: TypeAlias = Literal["preference", "habit", "convention", "decision", "cause"]
"""A preference is stated as one's own. A habit is a standing order, which may be meant for one project."""


@dataclass(frozen=True, slots=True)
class Cue:
    topic: Topic
    strength: int
    pattern: re.Pattern[str]


def _graded(topic: Topic, outright: list[str], usually: list[str], possibly: list[str]) -> list[Cue]:
    grades = {3: outright, 2: usually, 1: possibly}
    return [Cue(topic, strength, either(*patterns)) for strength, patterns in grades.items() if patterns]


_UNPOINTED = rf"(?:(?!{POINTING}).){{0,50}}?"
"""A stretch that speaks of things in general."""

_PREFERENCES = _graded(
    "preference",
    [
        rf"\bI(?:'d| would)? {w.SOFTLY}(?:prefer|rather(?! (?:you|we) \w+ed\b))\b",
        r"\bmy (?:\w+ )?(?:preference|style|rule)\b|^preferences?:",
        r"\bI (?:always|never|generally|usually) (?:want|like|expect|use|write)\b",
        r"我(?:更|比较)?(?:喜欢|偏好|习惯|倾向|讨厌|不喜欢)",
    ],
    [
        rf"\bI {w.SOFTLY}(?:like|love|hate|dislike|can't stand|{DONT} (?:like|care for|ever want))\b"
        rf"(?! (?:{POINTING}|what|how)(?! when| better))",
        rf"\bI(?: want|'d like| would like| expect| {DONT} want) (?!an? |you ){_UNPOINTED}{w.PRACTICE}",
        rf"\bI(?: want|'d like| expect| {DONT} (?:want|need)) (?:{w.PLURAL}|.{{3,50}}, (?:not|only|just) )",
        rf"\bI {DONT} want you (?:to |\w+ing)",
        one_of("not a (?:big |huge )?fan of, not keen on, drives me, (?:annoys|bugs|bothers) me, pet peeve"),
        r"\bI(?:'ve| have)? (?:told you|keep telling|already said|asked you)\b|\bhow many times\b",
        r"^for me\b|\b(?:remember|keep in mind|note) that I\b|^call me\b|\bI (?:work|learn"
        r"|read) (?:best|better)",
        r"^(?:I use|I work|I'm on|my \w+ is|I(?:'m| am) (?:colou?r|dyslexic|new to))\b.{0,50}\b(?:not|so)\b",
    ],
    [
        r"\b(?:to|for) me\b.{0,20}$",
        rf"\bI (?:find|use|{DONT} (?:want|need))\b",
        r"^I(?:'m| am)? \w+\b.{0,40}\bso\b",
        rf"{ORDER}{w.MANNER} (?!{POINTING}|an? )\S+ \S|\byou keep \w+ing\b",
    ],
)
_HABITS = _graded(
    "habit",
    [
        one_of(
            "from (?:now|here) on, (?:going|moving) forward, (?:in|for) (?:the )?future, as a (?:\\w+ )?rule"
        ),
        rf"{ORDER}(?:always|never|{DONT} ever) (?!mind|seen|heard|got|had|been|good|nice|great|happy|from"
        r"|\w+[^e]ed\b|\w+[^s]s\b)[\w`]",
        r"\bmake it a (?:habit|rule)\b|\bstanding (?:rule|order|instruction)\b",
        r"以后|今后|从现在(?:开始|起)|永远不要|一律|始终",
    ],
    [
        r"^(?:and |but |also,? )?next time\b|^(?!.*\bI'll\b).*\bnext time\W*$|[,.] ever\W*$|\bin general\b",
        rf"{ORDER}(?:{DONT}|no) .{{3,60}}\b(?:any ?more|again)\b|{ORDER}no more \S+ \S",
        r"\b(?:whenever|every time|each time|any ?time) you\b",
        r"^(?:when|before|after) (?:you (?!finish|are done|get a|start|begin|go on|continue|do)|\w+ing\b)"
        r"[^,]{3,70}, (?!it\b|the\b|I\b)",
        rf"{ORDER}(?:stop|quit) (?!everything|running|working)\w{{2,}}ing\b",
        rf"{ORDER}(?:prefer|favou?r|avoid|default to|stick to) (?!{POINTING})\S",
        rf"{ORDER}{DONT} (?!worry|forget|know|think|see|care|bother|need|understand|have|get|want"
        rf"|remember)\w+ "
        rf"(?:the (?:full|whole|entire)|(?!{POINTING}|me\b|an? |any(?:thing)? (?:else|more))\S+ \S)",
        rf"{ORDER}{w.MANNER} {w.PLURAL} (?!(?:for|of|to|from|in) (?:{POINTING}|`))\S|{w.PRACTICE},? please\b",
        one_of("(?:when|if) in doubt, goes for (?:all|any\\w*|every\\w*), by default, as a habit"),
        rf"{ORDER}(?:{DONT} (?!worry|forget|know|think|see|care|bother|need)\w+|no|{w.MANNER}) "
        rf"{_UNPOINTED}{w.PRACTICE}(?! (?:needed|yet|for {POINTING}))",
        rf"{ORDER}(?:use|write) (?!{POINTING}|an? )\D{{2,50}}(?:,| and)? (?:{w.INSTEAD}"
        rf"|never) (?!{POINTING})\D",
        rf"{ORDER}(?:show|tell|give|ask|check with|warn) me\b.{{3,60}}\b(?:first|before)\b",
        rf"{ORDER}(?:ask (?:me )?(?:first|before)|(?:answer|reply|respond|talk to me) in|keep your)\b",
        rf"{ORDER}be (?:more )?(?:brief|concise|terse|direct)\b|{ORDER}make sure (?:that )?(?:every"
        rf"|all|each) ",
        rf"^(?:all |every )?{w.PRACTICE} (?:should|must)|\byou should {w.MANNER}",
        r"\bunless I (?:ask|say|tell)\b|\bwithout (?:asking|checking with me|my \w+)\b|\bwhe\w+ possible\b",
        r"\bbefore (?:every|each|any|\w+ing any)|\bbefore (?:you )?(?:commit|push|merg)\w*",
        r"每次都|不要再|别再",
    ],
    [
        rf"{ORDER}{DONT} (?:\S+ ){{2}}",
        r"^\w+, not \w+",
        r"\b(?:everywhere|everything you|anything new)\b|不要",
    ],
)
_CONVENTIONS = _graded(
    "convention",
    [
        r"\b(?:team|company|project|repo|house|our) (?:policy|convention|rule|standard|style)\b",
        r"\b(?:by|the) convention\b|\bwe (?:always|never|only)\b|记住",
        r"^(?:please )?(?:remember|keep in mind|for the record|for future reference)(?: that\b|[:,]"
        r"| the\b| we\b)",
    ],
    [
        r"^(?:just )?(?:fyi|heads[- ]up|note that|note:|nb|important:|be aware|so you know)\b(?!\W*I\b)",
        rf"\bwe (?:{DONT} )?(?:use|deploy|release|commit|store|keep|name|pin|follow|support|target|squash|run"
        rf"|write) (?!{POINTING})",
        then(f"(?:in|for|across) {w.THIS_PROJECT}", one_of("is, are, use, must, should"), 80),
        then(
            one_of("is, are, must, should"), rf"in {w.THIS_PROJECT}|around here|\w+ed .{{0,50}} here\W*$", 80
        ),
        rf"(?:{w.THIS_PROJECT}|\bthe (?:repo|project|codebase)) (?:uses|targets|follows|requires|runs"
        rf"|is built)",
        rf"^our (?:\w+ )?{w.SYSTEM} (?!{BE} (?:\w+ing|down|broken|red|slow)\b|{w.WENT_WRONG})\w",
        then(
            w.SYSTEM,
            r"\b(?:needs?(?! (?:to|\w+ing|work|an?|more|some)\b)|requires?|only (?:\w+s|pass|run|work))\b",
            20,
        ),
        then(w.SYSTEM, r"\bwon't \w+ (?:unless|without)\b|\b(?:is|are) (?:\w+ )?\w+ (?:every|nightly)\b", 20),
        rf"{w.SYSTEM} (?:lives? in|go(?:es)? (?:through|out)|runs? (?!fine|out|into|again|ok)\S+ \S"
        rf"|are always (?!{w.WENT_WRONG})|(?:is|are) (?:run|stored|kept|managed|built) (?:with|in|by"
        rf"|as|from))",
        then(r"\byou (?:have to|must|need to)\b", one_of("before, after, or else, or the, otherwise"), 80),
        r"\b(?:is|are) (?:auto-?)?generated\b|\bmust (?:always|never)\b|, never (?:from|by|in|on|through)\b",
        then(r"\b(?:(?:has|have|needs?) to|must) be \w+\b", one_of("before, after, first, or, otherwise")),
        then(one_of("nobody, no one, only"), one_of("may, is allowed to, are allowed to"), 30),
        rf"^(?!{POINTING}|I )(?:\S+ ){{1,4}}(?:is|are) (?!{w.WENT_WRONG})\w+(?:ed|en) (?:by|from|in|on"
        rf"|with|via) ",
        r"^(?:we|this (?:service|package|module)) (?:[\w-]+ (?:every|all\b)|owns?\b)|, so (?:don't"
        r"|never|always)\b",
        r"必须|我们(?:团队|项目)|这个项目",
    ],
    [
        r"\b(?:must|mustn't|shouldn't|should (?:never|always))\b",
        r"^our \w+",
        r"\b(?:lives?|defined) in\b",
        # Any statement about things in general.
        rf"^(?!{POINTING}|I\b|you\b)(?:\S+ ){{1,5}}(?:is|are|has|have) "
        rf"(?!{w.WENT_WRONG}|\w+ing\b)(?:\S+ ){{3}}",
        r"^we \w+ (?!to\b)(?:\S+ ){2}",
    ],
)
_PROJECT_FINDINGS = _graded(
    "convention",
    [],
    [
        r"\bgotcha\b|\bworth (?:remembering|knowing)\b|\bfor future reference\b|\blessons? learn\w+",
        then(
            then(w.SYSTEM, r"\b(?:requires?|needs?(?! (?:to|\w+ing|an?)\b)|only (?:pass|run|work)\w*)\b", 20),
            one_of("running, set, first, before, or, otherwise, unless"),
            80,
        ),
        then(w.THIS_PROJECT, one_of("must, requires, never, always, not"), 80),
    ],
    [r"^(?:note that|note:|important:|keep in mind)", rf"{w.THIS_PROJECT} uses\b"],
)
_DECISIONS = _graded(
    "decision",
    [
        r"\b(?:I|we|team|they)(?:'ve| have| has| had)?(?: \w+ly| all| just)? "
        + one_of(
            "decided, agreed, settled on, opted, chose, chosen, standardi[sz]ed, made up (?:my|our) minds?"
        ),
        r"\b(?:decision|final (?:answer|call))\b[^.:]{0,30}(?::|\b(?:is|was)\b)",
        r"^(?:decided|agreed)(?::| to| on| that)|\bas (?:agreed|decided)\b|决定|敲定|最终选",
    ],
    [
        r"\b(?:let's|lets|we'll|we will|we're|we are|I'll|I'm|I am|I|we)(?: just| going to)? "
        r"(?:(?:go|going|went) with|stick(?:ing)? (?:with|to)|standardi[sz]\w+ on)\b",
        r"\bwe(?:'re| are) (?:not |no longer )?"
        + one_of(
            "moving, switching, migrating, dropping, keeping, adopting, staying, replacing, deprecating"
        ),
        rf"\bwe(?:'ll| will| won't|(?:'re| are)(?: not)? going to)(?: not)? {w.CHOOSE}",
        r"^(?:\w+, )?(?:going|sticking|staying) with\b|\bI(?:'m| am) (?:choosing|opting)\b",
        one_of("signed off on, ruled out, (?:it's|that's) settled, we'll do (?!(?:it|th))\\S+"),
        r"\bis what we(?:'re|'ll| are| will)\b|我们(?:就|改|统一|选)用|采用",
        then(
            rf"\b(?:let's|lets|we should) {w.CHOOSE}(?! {POINTING}| an? )", rf"{w.INSTEAD}|{WHY}|\bfor\b", 80
        ),
        then(
            then(rf"\bI(?:'ll| will)? (?:{w.CHOOSE}|picked|used|kept)", w.INSTEAD, 80), rf"{WHY}|\bso\b", 80
        ),
    ],
    [rf"\b(?:let's|lets) {w.CHOOSE}", r"\bthe plan is\b|\btrade-?off\b|\bwe'll \w+ (?:\S+ ){5}"],
)
_CAUSES = _graded(
    "cause",
    [
        rf"\broot[- ]cause\b[^.:]{{0,60}}?(?:{BE}|\bturn\w+ out\b|:| [-—–] ) ?\S",
        rf"{BE} the (?:root cause|culprit)\b|\bthe (?:culprit|(?:real |actual )?cause)\b.{{0,40}}?(?:{BE}|:)",
        then(rf"\b(?:underlying|real|actual) {FAULT}", BE, 20),
        rf"(?:{BE}|being) caused by\b|" + then(FAULT, one_of("(?:caused|triggered) by, due to"), 40),
        then(one_of("traced, tracked, narrowed"), r"\bto\b"),
        r"根本原因|根因|原因[是在：]|问题出在|问题在于",
    ],
    [
        r"\bturn(?:s|ed) out\b(?: \S+){6}|\ball along\b|\bboil(?:s|ed) down to\b",
        rf"\bthe {FAULT}(?: here)?(?::| (?:is|was)(?: that|:| an?\b| the\b| `| we\b| our\b| (?:in"
        rf"|with)(?: \S+){{4}}))",
        then(r"\bthe reason\b", BE, 100) + r"|\bwhat(?:'s| is| was) (?:happening|going on) (?:is|was)\b",
        then(w.WENT_WRONG, WHY + r"(?: \S+){3}", 90),
        then(
            FAULT,
            rf"\b(?:(?:c[oa]me|stem|result|originate)\w* from|(?:happen|occur)\w* (?:only )?when)\b|{WHY}",
        ),
        then(
            one_of("caus(?:es|ed|ing), le(?:d|ads) to, explains, triggered"), rf"{FAULT}|{w.WENT_WRONG}", 40
        ),
        rf"\b(?:it|this|that|the {FAULT})(?:'s| is| was) an? (?:\w+ )?{w.BUG_KIND}(?: \S+){{3}}",
        then(r"\b(?:which is|that's|that is|this is) why\b", rf"{FAULT}|{w.WENT_WRONG}"),
        then(r"\b(?:was|were)(?:n't| not| never| being) \w+|\btwice\b", r", (?:so|which) (?!I\b|should)", 90),
        then(r"\b(?:was|were) \w+(?:ed|ing)\b", then(r", (?:so|which) (?!I\b|should)", w.WENT_WRONG, 50), 90),
        r"\b(?:it|that|this)(?:'s| is| was) because(?: \S+){4}|\bhere(?:'s| is) why\b.*: \S",
        then(one_of("which is what, (?:source|origin) of, responsible for, behind the"), FAULT, 30),
        rf"{w.FOUND_OUT}\W+(?:\S+ ){{5}}|^(?:cause|diagnosis|why it (?:failed|broke)): ",
        r"是因为|是由于|导致",
    ],
    [
        then(one_of("so, hence, therefore, which"), w.WENT_WRONG),
        rf"(?:\S+ ){{3}}(?:{WHY}|\bresult of\b|\bstems? from\b)(?: \S+){{4}}",
        r"\bthe fix (?:is|was)\b|\bturn(?:s|ed) out\b",
    ],
)

FROM_USER = (*_PREFERENCES, *_DECISIONS, *_HABITS, *_CONVENTIONS, *_CAUSES)
FROM_ASSISTANT = (*_PROJECT_FINDINGS, *_DECISIONS, *_CAUSES)
