"""Separates what a user typed from the text that a harness, such as Claude Code, adds to their message."""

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
    """Return what the user typed, without a harness's text or our advice block. It may be empty."""
    return without_harness(split_block(text)[0]).strip()


def without_harness(text: str) -> str:
    """Return a user's text without what a harness added to it. Our advice block at its end is kept."""
    # A skill's call opens with this tag and is the task. Built-in commands, which open otherwise, are not.
    skill = " ".join(_SKILL.findall(text)) if text.startswith("<command-message>") else ""
    bare = skill + _HARNESS_ELEMENT.sub(_if_quoted, text)
    before, opening, block = bare.partition(OPEN)
    words = _request_in(before.strip())
    if bare == text and words == before.strip():
        return text
    return "\n\n".join(filter(None, (words, opening + block)))


def without_billing_line(prompt: str) -> str:
    """Return a system prompt without Claude Code's billing header, which differs in each conversation."""
    return _BILLING_LINE.sub("", prompt)


def _request_in(text: str) -> str:
    """Return the request after an editor's list of open files, or "" if the text is only a notice."""
    context, opened, query = text.partition("<user_query>")  # Cursor puts the request last, in this tag.
    if opened and "</user_query>" in query and (not context or _ANY_ELEMENT.search(context)):
        return query.rpartition("</user_query>")[0].strip()
    if _EDITOR.match(text) or _REQUEST.match(text):  # Codex's editor lists what is open before the request.
        return _REQUEST.split(text, maxsplit=1)[-1]
    return "" if _NOTICE.match(text) or not _ANY_ELEMENT.sub("", text).strip() else text


def _if_quoted(element: re.Match[str]) -> str:
    """Return a harness's tag if it stands inside a sentence, where the user quotes it, and otherwise ""."""
    text, (start, end) = element.string, element.span()
    return "" if text[start - 1 : start] in "\n>" or text[end : end + 1] in "\r\n<" else element[0]
