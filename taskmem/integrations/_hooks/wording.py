"""The word lists and grammar that the gate's cues are built from."""

import re


def one_of(listed: str) -> str:
    """A pattern for any of the comma-separated words or phrases, each itself a pattern."""
    return rf"\b(?:{'|'.join(part.strip() for part in listed.split(','))})\b"


def then(first: str, second: str, within: int = 60) -> str:
    return f"(?:{first}).{{0,{within}}}?(?:{second})"


def either(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns), re.IGNORECASE)


_FILLER = one_of("""and, but, also, so, ok, okay, oh, btw, please, pls, just, actually, do, can you,
    could you, you (?:should|must|need to|have to), (?:make|be) sure (?:to|you), remember to, try to,
    I(?: want| need|'d like) you to""")
ORDER = rf"(?:^|[,;:—–] ?| - )(?:{_FILLER},? ){{0,4}}"
"""Where an order can start: at the opening of a clause, after any filler."""
DONT = r"(?:don't|do not|dont|(?:can|could|would) you (?:please )?not)"
BE = one_of("is, are, was, were")
WHY = one_of("because, since, due to, owing to")
POINTING = one_of("it, this, that, the, those, these, them, my, your, here, there")
"""Words that tie a sentence to the thing at hand."""
PLURAL = rf"(?:(?!{POINTING}|an? |some |more |to |for )[\w`-]+ ){{0,2}}(?!{POINTING})[a-z]{{2,}}[^\Wsu]s\b"
"""Things in general, as in "log messages", where a task would say "the log message"."""
SOFTLY = r"(?:(?:\w+ly|much|always|just|also|do|still|tend to) ){0,2}"

PRACTICE = one_of(r"""commits, commit (?:message|subject)s?, PRs, pull requests, branch(?:es| names),
    comments, docstrings?, type (?:hint|annotation)s, (?:variable|function|file) names, naming,
    imports, functions, classes, components, tests, mocks, assertions, exceptions, logging,
    (?:single|double) quotes, semicolons, tabs, spaces, indentation, emojis?, abbreviations,
    dependencies, answers, replies, responses, explanations, summaries, diffs, \w+ code, migrations,
    queries, javascript, typescript, python, rust, sql, css, \w+ style, \w+ spelling""")
"""How work is done, as opposed to a piece of work."""
MANNER = one_of("""use, write, keep, put, name, prefix, format, indent, follow, stick (?:to|with),
    give me, lead with, default to,
    favou?r, prefer, avoid, explain, include, group, sort, squash, sign, wrap""")
SYSTEM = one_of(r"""tests?, suite, builds?, ci, pipeline, server, app, api, backend, frontend, migrations?,
    deploy(?:s|ments?)?, releases?, scripts?, database, db, staging, production, prod, secrets, keys,
    config\w*, timestamps, dates, ids, branch, linter""")
"""The parts of a project that have standing facts."""
FAULT = one_of(r"""(?:bug|issue|problem|error|failure|leak|hang|deadlock|race|regression|timeout|spike)s?,
    crash(?:es)?, flak\w+, slow(?:ness|down), corruption, mismatch, growth, duplicates, outage, [45]\d\ds?,
    exceptions?, [a-z]{3}[a-z]*error, panic, segfault""")
WENT_WRONG = one_of(r"""fail\w*, br(?:oke|eak)\w*, crash\w*, h[au]ng\w*, flak\w+, leak\w*, slow, tim\w+ out,
    dropp?\w*, los[te]s?, stuck, stale, wrong\w*, missing, empty, twice, ignor\w+, reject\w+, thr[eo]w\w*,
    exhaust\w+, overw\w+, corrupt\w*, swallow\w*, skipp?\w*, collid\w+, deadlock\w*, undefined, null,
    (?<!will )never, happen\w*, occur\w*, \w+n't""")
BUG_KIND = one_of(r"""race(?: condition)?, off-by-one, deadlock, (?:memory|connection) leak, circular \w+,
    \w+ mismatch, \w+ conflict, n\+1, stale \w+, time ?zone \w+, integer overflow, missing \w+""")
CHOOSE = one_of("""use, keep, store, stick, stay, switch, move, adopt, drop, standardi[sz]e, target, ship,
    support, go with, go for, pin, host, replace""")
INSTEAD = one_of("over, rather than, instead of, not")
THIS_PROJECT = r"\b(?:this|our) (?:repo|repository|project|codebase|team|monorepo|service|package)\b"
FOUND_OUT = (
    rf"^(?:(?:ah|aha|ok|okay|now)\W+)?(?:I(?:'ve| have)? )?(?:(?:found|see|figured|spotted|identified|fixed"
    rf"|that explains) (?:it|why|the (?:{FAULT}|cause)|what's \w+)(?: out| now)?|understand"
    rf"|fixed)(?=[.!:,]| [—–-])"
)
"""A lead such as "Found it", after which the explanation comes."""
