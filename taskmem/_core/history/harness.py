"""Tells what a user typed from what a coding agent's harness put into the user's turn."""

import re

from taskmem._core.text.frame import OPEN, split_block

# Each name is spelled out, since an unclosed tag costs one pass over the text for each different name.
_HARNESS_TAGS = (
    r"system[-_]reminder|system_instruction|(?:local-)?command-(?:name|message|args|stdout|stderr|caveat)"
    r"|bash-(?:input|stdout|stderr)|ide_(?:opened_file|selection|diagnostics)|teammate-message"
    r"|(?:user-prompt-submit|session-start|(?:pre|post)-tool-use|stop)-hook|user_shell_command|turn_aborted"
    r"|(?:task|agent|subagent|bash)[-_]notification|(?:environment|codex_internal|goal)_context"
    r"|environment_details|recommended_plugins"
)
# Any application might use these names, so they count only in a text that holds nothing else.
_COMMON_TAGS = (
    r"tick|skill|timestamp|user_(?:instructions|action|info)|additional_data|cursor_commands"
    r"|(?:attached|image|open_and_recently_viewed)_files"
)
_ELEMENT = r"<({})(?: [^<>]{{0,300}})?>(?:[^<]++|<(?!/?\1[ >]))*+</\1>"
_HARNESS_ELEMENT = re.compile(_ELEMENT.format(_HARNESS_TAGS))
_ANY_ELEMENT = re.compile(_ELEMENT.format(f"{_HARNESS_TAGS}|{_COMMON_TAGS}"))
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header: .*\n?")
_NOTICE = re.compile(
    r"\[Request interrupted|Caveat: The messages below|This session is being continued from a previous"
    r"|Base directory for this skill:|# AGENTS\.md instructions"
    r"|(?:Stop|SubagentStop|SessionStart|UserPromptSubmit|P\w+ToolUse)\S{0,40} hook \w+"
)
_SKILL = re.compile(r"<command-(?:name|args)>([^<]*)</command-")
_EDITOR = re.compile(r"# (?:Context from my IDE|Files mentioned|Selected text|In app browser|Diff comments)")
_REQUEST = re.compile(r"^## My request(?: for \w+)?:\s*", re.MULTILINE)


def own_words(text: str) -> str:
    """What the user typed, without our block; empty if the harness wrote all of the text."""
    return without_harness(split_block(text)[0]).strip()


def without_harness(text: str) -> str:
    """One text of a user's turn without what a harness wrote. A block of ours that ends it is kept."""
    # A skill's call opens with this tag and is the task. Built-in commands, which open otherwise, are not.
    skill = " ".join(_SKILL.findall(text)) if text.startswith("<command-message>") else ""
    bare = skill + _HARNESS_ELEMENT.sub(_if_quoted, text)
    before, opening, block = bare.partition(OPEN)
    words = _request_in(before.strip())
    if bare == text and words == before.strip():
        return text
    return "\n\n".join(filter(None, (words, opening + block)))


def without_billing_line(prompt: str) -> str:
    """A system prompt without Claude Code's first line, which differs from one conversation to the next."""
    return _BILLING_LINE.sub("", prompt)


def _request_in(text: str) -> str:
    context, opened, query = text.partition("<user_query>")  # Cursor puts the request last, in this tag.
    if opened and "</user_query>" in query and (not context or _ANY_ELEMENT.search(context)):
        return query.rpartition("</user_query>")[0].strip()
    if _EDITOR.match(text) or _REQUEST.match(text):  # Codex's editor lists what is open before the request.
        return _REQUEST.split(text, maxsplit=1)[-1]
    return "" if _NOTICE.match(text) or not _ANY_ELEMENT.sub("", text).strip() else text


def _if_quoted(element: re.Match[str]) -> str:
    """The element if it stands inside a sentence, where the user is quoting it, and otherwise nothing."""
    text, (start, end) = element.string, element.span()
    return "" if text[start - 1 : start] in "\n>" or text[end : end + 1] in "\r\n<" else element[0]
