"""The wording that marks a sentence as worth keeping, or as not worth it.

A cue's strength is 3 where the wording says so outright, 2 where it usually means it, and 1 where it may.
Raise `VERSION` with any change here or in the gate: each note records it.
"""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

VERSION = "1"

Topic: TypeAlias = Literal["preference", "habit", "convention", "decision", "cause"]
"""A preference is stated as one's own. A habit is a standing order, which may be meant for one project."""


@dataclass(frozen=True, slots=True)
class Cue:
    topic: Topic
    strength: int
    pattern: re.Pattern[str]


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.IGNORECASE)


def _cues(topic: Topic, strength: int, *patterns: str) -> Cue:
    return Cue(topic, strength, _any(*patterns))


# Where an order can start: at the opening of a clause, after any filler.
_ORDER = (
    r"(?:^|[,;:—–] ?| - )(?:(?:and|but|also|so|ok|okay|oh|btw|please|pls|just|no|actually|do|can you|could you"
    r"|you (?:should|must|need to|have to)|(?:make|be) sure (?:to|you)|remember to|try to|I (?:want|need) you to),? )*"
)
_SOFTLY = (
    r"(?:(?:really|much|strongly|generally|usually|always|personally|just|also|do|still|actually|tend to) )*"
)
_FAULT = (
    r"(?:bug|issue|problem|error|failure|crash|leak|hang|deadlock|race|flak\w+|slow\w+|regression|timeout"
    r"|corruption|mismatch|growth|spike|duplicate|outage|[45]\d\d)s?"
)
_WENT_WRONG = (
    r"(?:fail\w*|br(?:oke|eak)\w*|crash\w*|h[au]ng\w*|flak\w+|leak\w*|slow|tim\w+ out|dropped|lost|stuck|stale"
    r"|wrong|missing|empty|twice|ignored|rejected|thr[eo]w\w*|happen\w*|occur\w*|(?:did|does|was|is)n't \w+)"
)
_WHY = r"(?:because|since|due to|owing to)"
_KEEP = r"(?:use|keep|store|stick|stay|switch|move|adopt|drop|standardi[sz]e|target|ship|go with|go for)"

_CAUSES = (
    _cues(
        "cause",
        3,
        r"\broot[- ]cause\b[^.:]{0,60}?(?:\b(?:is|was|were|are|turn\w+ out)\b|:| [-—–] ) ?\S",
        r"\b(?:is|was) the (?:root cause|culprit)\b|\bthe (?:culprit|(?:real |actual )?cause)\b.{0,40}?(?:\b(?:is|was)\b|:)",
        rf"\b(?:underlying|real|actual) {_FAULT}\b.{{0,20}}?\b(?:is|was)\b",
        rf"\b(?:is|was|are|were|being) caused by\b|\b{_FAULT}\b.{{0,40}}\b(?:caused by|due to)\b",
        r"\b(?:traced|tracked|narrowed)\b.{1,60}\bto\b",
        r"根本原因|根因|原因[是在：]|问题出在|问题在于",
    ),
    _cues(
        "cause",
        2,
        r"\bturn(?:s|ed) out\b|\ball along\b|\bboil(?:s|ed) down to\b",
        rf"\bthe {_FAULT}(?: here)? (?:is|was)(?: that|:| an?\b| the\b| in\b| with\b| `| we\b| our\b)",
        r"\bthe reason\b.{0,100}\b(?:is|was)\b|\bwhat(?:'s| is| was) (?:happening|going on) (?:is|was)\b",
        rf"\b{_WENT_WRONG}\b.{{0,90}}\b{_WHY}\b(?: \S+){{3}}",
        rf"\b{_FAULT}\b.{{0,50}}\b(?:(?:come|came|stem|result|ar[io]se|originate)\w* from|(?:happen|occur)\w* (?:only )?(?:when|if)|{_WHY})\b",
        rf"\b(?:caus(?:es|ed|ing)|led to|leads to|explains|triggered)\b.{{0,40}}\b{_FAULT}\b",
        r"\b(?:which is|that's|that is|this is) why\b",
        rf"^(?:ah|aha|ok|okay)?,? ?(?:I )?(?:found|see|figured|spotted|identified|that explains) (?:it|why|the {_FAULT}|the cause)(?: out)?\b[.!:, —–-]+(?:\S+ ){{5}}",
        r"^(?:cause|diagnosis|why it (?:failed|broke)): ",
        r"是因为|是由于|导致",
    ),
    _cues(
        "cause",
        1,
        rf"\b(?:so|hence|therefore|which (?:makes|made|means|meant))\b.{{0,60}}\b{_WENT_WRONG}\b",
        r"\bthe fix (?:is|was)\b",
    ),
)
_DECISIONS = (
    _cues(
        "decision",
        3,
        r"\b(?:I|we|team|they)(?:'ve| have| has| had)?(?: \w+ly| all| just)? (?:decided|agreed|settled on|opted|chose|chosen|standardi[sz]ed)\b",
        r"\b(?:decision|final (?:answer|call))\b[^.:]{0,30}(?::|\b(?:is|was)\b)|^(?:decided|agreed)(?::| to| on| that)|\bas (?:agreed|decided)\b",
        r"决定|敲定|最终选",
    ),
    _cues(
        "decision",
        2,
        r"\b(?:let's|lets|we'll|we will|we're|we are|I'm|I am|I|we)(?: just| going to)? (?:(?:go|going|went) with|stick(?:ing)? (?:with|to)|standardi[sz]\w+ on)\b",
        r"\bwe(?:'re| are) (?:not )?(?:moving|switching|migrating|dropping|keeping|adopting|staying|replacing|deprecating|shipping)\b",
        rf"\bwe(?:'ll| will| won't|'re going to| are going to)(?: not)? {_KEEP}\b|\bis what we(?:'re|'ll| are| will)\b",
        rf"\b(?:let's|lets|I picked|we picked|going with)\b.{{0,80}}\b(?:over|rather than|instead of)\b.{{0,80}}\b(?:{_WHY}|so|as)\b",
        r"我们(?:就|改|统一|选)用|采用",
    ),
    _cues("decision", 1, rf"\b(?:let's|lets) {_KEEP}\b", r"\bthe plan is\b|\btrade-?off\b"),
)

FROM_USER = (
    _cues(
        "preference",
        3,
        rf"\bI(?:'d| would)? {_SOFTLY}(?:prefer|rather)\b|\bmy (?:\w+ )?(?:preference|style|rule)\b|^preferences?:",
        r"\bI (?:always|never|generally|usually) (?:want|like|expect|use|write)\b",
        r"我(?:更|比较)?(?:喜欢|偏好|习惯|倾向|讨厌|不喜欢)",
    ),
    _cues(
        "preference",
        2,
        rf"\bI {_SOFTLY}(?:like|love|hate|dislike|can't stand|(?:don't|do not) (?:like|care for|ever want))\b(?! (?:it|this|that|the|what|how|your)\b(?! when| better))",
        r"\bnot a (?:big |huge )?fan of\b|\bdrives me\b|\b(?:annoys|bugs|bothers) me\b|\bpet peeve\b",
        r"\bI(?:'ve| have)? (?:told you|keep telling|already said|asked you)\b|\bhow many times\b",
        r"^for me\b|\b(?:remember|keep in mind|note) that I\b|\bI use\b.{0,30}\b(?:not|so)\b",
    ),
    _cues(
        "preference",
        1,
        r"\b(?:to|for) me\b.{0,20}$",
        r"\bI find\b",
        r"\bI (?:don't|do not) (?:want|need)\b",
        r"^I(?:'m| am| work| use)\b.{0,40}\bso\b",
    ),
    _cues(
        "habit",
        3,
        r"\bfrom (?:now|here) on\b|\b(?:going|moving) forward\b|\b(?:in|for) (?:the )?future\b|\bas a (?:general )?rule\b",
        rf"{_ORDER}(?:always|never(?! ?mind| (?:seen|heard|got|had|been|\w+[^e]ed)\b)|(?:don't|do not) ever) [\w`]",
        r"\bmake it a (?:habit|rule)\b|\bstanding (?:rule|order|instruction)\b",
        r"以后|今后|从现在(?:开始|起)|永远不要|一律|始终",
    ),
    _cues(
        "habit",
        2,
        r"^(?:and |but |also,? )?next time\b|\bnext time\W*$|[,.] ever\W*$|\bany ?more\W*$(?<!work anymore)|\bin general\b",
        r"\b(?:whenever|every time|each time|any ?time) you\b|^(?:when|before|after) (?:you(?!'re (?:done|finished|ready)| (?:finish|are done|get a))|\w+ing)\b[^,]{3,70}, (?!it\b|the\b|I\b)",
        rf"{_ORDER}(?:stop|quit) (?!everything|running|working)\w{{2,}}ing\b|{_ORDER}(?:prefer|favou?r|avoid) \S",
        rf"{_ORDER}(?:don't|do not|no) (?!worry|forget|know|think|see|care|bother|need|problem|idea|luck)(?:\w+ )?(?!(?:it|this|that|the|those|these|them|my|any)\b)\w{{3,}}s\b",
        rf"{_ORDER}(?:use|write|keep) (?!(?:it|this|that|the|those|these|an?)\b).{{2,50}}(?:, not|,? never|,? rather than|,? instead of| over) \S",
        rf"{_ORDER}(?:show|tell|give|ask|check with|warn) me\b.{{3,60}}\b(?:first|before)\b|{_ORDER}ask (?:me )?(?:first|before)\b",
        rf"{_ORDER}(?:keep|make) (?:your|answers|replies|responses|explanations|commits|commit messages|PRs|functions|comments)\b",
        rf"{_ORDER}(?:answer|reply|respond|talk to me) in\b|{_ORDER}be (?:more )?(?:brief|concise|terse|direct)\b",
        r"\bunless I (?:ask|say|tell)\b|\bwithout (?:asking|checking with me|my \w+)\b|\b(?:wherever|whenever|where) possible\b",
        r"\bbefore (?:every|each|any) \w+|\bbefore (?:you )?(?:commit|push|merg)\w*",
        r"每次都|不要再|别再",
    ),
    _cues(
        "habit",
        1,
        rf"{_ORDER}(?:don't|do not) (?:\S+ ){{2}}",
        r"^\w+, not \w+",
        r"\b(?:everywhere|everything you|anything new)\b",
        r"不要",
    ),
    _cues(
        "convention",
        3,
        r"\b(?:team|company|project|repo|house|our) (?:policy|convention|rule|standard|style)\b|\bby convention\b|\bthe convention\b",
        r"^(?:please )?(?:remember|keep in mind|for the record|for future reference|note to self)(?: that\b|:|,| the\b| we\b| our\b)",
        r"\bwe (?:always|never|only)\b|记住",
    ),
    _cues(
        "convention",
        2,
        r"^(?:just )?(?:fyi|heads[- ]up|note that|note:|nb\b|important:|be aware|careful[,:]|(?:just )?so you know)",
        r"\bwe (?:don't |do not )?(?:use|deploy|release|commit|store|keep|name|pin|follow|support|target|squash|run|write)\b",
        r"\b(?:in|for|across|throughout) (?:this|our) (?:repo|repository|project|codebase|team|monorepo)\b.{0,80}\b(?:is|are|use|must|should)\b",
        r"\b(?:is|are|must|should)\b.{0,80}\b(?:in this (?:repo|repository|project|codebase)|around here)\b|\b(?:are|is) (?:named|called|stored|kept)\b.{0,50}\bhere\b",
        r"\b(?:this|our|the) (?:repo|repository|project|codebase|team) (?:uses|targets|follows|requires|runs|is built)\b",
        r"\b(?:tests?|suite|build|ci|server|app|migrations?|deploys?|script)\b.{0,20}\b(?:needs?(?! (?:to|fixing|updating|work|an?|more|some)\b)|requires?|only (?:\w+s|pass|run|work)|won't \w+ (?:unless|without))\b",
        r"\byou (?:have to|must|need to)\b.{0,80}\b(?:before|after|first|or (?:else|the|it)|otherwise)\b",
        r"\bonly (?:\w+s|from|on)\b.{0,40}\b(?:branch|ci|staging|production)\b|\b(?:is|are) (?:auto-?)?generated\b|\bmust (?:always|never)\b",
        r"必须|我们(?:团队|项目)|这个项目",
    ),
    _cues(
        "convention",
        1,
        r"\b(?:must|mustn't|shouldn't|should (?:never|always))\b",
        r"^our \w+",
        r"\b(?:lives?|is defined|are defined) in\b",
    ),
    *_DECISIONS,
    *_CAUSES,
)
FROM_ASSISTANT = (
    _cues(
        "convention",
        2,
        r"\bgotcha\b|\bworth (?:remembering|knowing)\b|\bfor future reference\b|\blessons? learn\w+",
        r"\b(?:tests?|suite|build|ci)\b.{0,20}\b(?:requires?|needs?(?! (?:to|updating|fixing|an?)\b)|only (?:pass|run|work)\w*)\b.{0,80}\b(?:running|set|first|before|or|otherwise|unless)\b",
        r"\bthis (?:repo|repository|project|codebase)\b.{0,80}\b(?:must|requires|never|always|and not|, not)\b",
    ),
    _cues(
        "convention",
        1,
        r"^(?:note that|note:|important:|keep in mind)",
        r"\bthis (?:repo|project|codebase) uses\b",
    ),
    *_DECISIONS,
    *_CAUSES,
)

PASSING = _any(
    r"\b(?:for now|right now|just (?:this once|now)|this time|for (?:the moment|today|this (?:one|run|task|step)))\b",
    r"\b(?:don't|do not|not)\b.{0,40}\byet\b|\bsee what happens\b|暂时|这次|先不",
)
"""It holds only for the moment."""
UNSURE = _any(
    r"\b(?:maybe|perhaps|probably|possibly|might|may be|could be|not sure|unsure|unclear|unknown|whether|undecided)\b",
    r"\b(?:I (?:suspect|wonder|guess)|my (?:guess|hunch)|hypothesis|likely|(?:have|has|could|ca|did)n't (?:\w+ )?(?:decided|f[io]u?nd|confirm\w*|tell))\b",
    r"^if (?:you|we|the|it|that|this)\b.{0,60}\b(?:is|was|decided?|prefer|like|want)\b|可能|也许|不确定|还没",
)
ASKING = _any(
    r"[?？]\W*$(?<!ok\?)(?<!okay\?)(?<!please\?)",
    r"^(?:why|how(?! many times)|which|what (?:is|are|do|does|did|was)|should (?:we|I)|is|are|does|did|do you)\b",
)
POLITE_ORDER = _any(r"^(?:\w+, )?(?:can|could|would|will) you\b", r"\bhow many times\b")
NARRATING = _any(
    r"^(?:\w+[,.!] )?(?:now,? |next,? |first,? |then )?(?:let me|let's (?:see|check|look|try|run|find|start)|I(?:'ll| will| need to| should|'m going to| want to))\b",
    r"^(?:still |now |I'm (?:still |now )?)?(?:running|checking|looking|working|waiting|investigating|searching|reading|trying|retrying|digging)\b",
    r"\b(?:the|my|that|this) (?:last |previous )?(?:edit|tool call|command|search|grep|patch|read|write) (?:failed|timed out|didn't)\b",
    r"\b(?:I'll|let me) (?:retry|try|fix|check|look|re-?run)\b|\b\d+ ?(?:of|/) ?\d+ \w+ (?:done|complete|so far)|^(?:progress|status|step \d)",
    r"^(?:I(?:'ve| have)? )?(?:also )?(?:added|updated|modified|created|edited|changed|deleted|removed|renamed|wrote|committed|pushed)\b",
    r"^(?:(?:files? )?(?:changed|modified)|changes|what changed)\b[^:]{0,20}:|^(?:让我|正在|接下来|我来|我先)",
)
"""The assistant says what it is doing or has edited."""
ECHOING = _any(
    r"^(?:understood|got it|noted|will do|sure|ok(?:ay)?|you're (?:absolutely )?right|agreed|sounds good|好的|明白)\b"
)
"""The assistant repeats what the user has just said."""
OF_THIS_PROJECT = _any(
    r"\b(?:this|our|the) (?:repo|repository|project|codebase|team|monorepo|service|app|package)\b|\bhere\W*$|这个项目|本项目"
)
NAMES_PROJECT_PARTS = _any(
    r"\b(?:we|our|staging|production|prod)\b|\s[\w.-]+/(?:\s|$|[\w-]+/)|`(?:make|just|npm run|docker|\./)|\b(?:make [a-z]+-[a-z]+|docker[ -]compose)\b"
)
LEANS_BACK = _any(
    r"^(?:\w+,? )?(?:it|this|that|these|those|they)(?:'s| is| was| are| were| happens| happened| fails)\b",
    r"\b(?:do|did|use|using) (?:that|this|it)\b",
)
"""It cannot be understood without the sentence before it."""
CARRIES_ON = _any(r"^(?:it|it's|they|this|that|so|because|otherwise|no|not|use|start|run|instead)\b")
"""It completes the sentence before it."""
