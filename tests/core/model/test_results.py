"""What a tool's result says: it worked, the call was at fault, the service was down, or a person refused."""

import pytest

from taskmem import ToolMessage, read_result

# The flag `is_error` and what the result then says, with results that say so.
RESULTS = {
    (None, "faulty"): [
        "bash: pytest3: command not found",
        "cat: a.txt: No such file or directory",
        "usage: ship [-h]\nship: error: unrecognized arguments: --all",
        'loading\nTraceback (most recent call last):\n  File "a.py", line 1\nKeyError: 3\n',
        "执行出错：找不到命令",
        "Error: timeout must be positive",
    ],
    (None, "worked"): [
        '{"stdout": "", "exit_code": 0}',
        "<returncode>0</returncode>",
        '{"status": "done", "errors": 3}',
        "find: /root: Permission denied\n./a.txt",
        "Order 7 was cancelled by user",
        '{"order": 7, "message": "User cancelled the subscription"}',
        "The module raises:\nKeyError",
        "app.log:12: bash: x: command not found",
        "09:00 started\n09:05 the request timed out",
        '{"job": 7, "state": "done", "last_warning": "timed out"}',
    ],
    (False, "worked"): ["ERROR: card declined", '{"error": "shown to the user"}', "", "[" * 9999],
    (False, "faulty"): [
        '{"stdout": "", "exit_code": 2}',
        "<returncode>127</returncode>\n<output></output>",
        "Output: unknown flag\nExit Code: 2",
        "Wall time: 0.2 seconds\nProcess exited with code 2\nOutput:\nunknown flag",
        "HTTP 404 Not Found",
        '{"status_code": 422}',
    ],
    (False, "unavailable"): [
        "HTTP 503 Service Unavailable",
        "Error: connection to 'ledger' timed out",
        "Error: timeout",
        "Error: timeout of 5000ms exceeded",
        "Exit code 124",
        "openai.InternalServerError: Error code: 500",
        'Traceback (most recent call last):\n  File "a.py"\nrequests.HTTPError: 500 Server Error: for url',
        '{"status": 429}',
        '{"error": "rate limit exceeded"}',
    ],
    (False, "refused"): [
        "The user declined this command.",
        "Tool call rejected by the user",
        "用户拒绝了该操作",
    ],
    (True, "faulty"): ["nope"],
    (True, "unavailable"): ["connect ECONNREFUSED"],
    (True, "refused"): ["The user doesn't want to proceed with this tool use.", "Cancelled by user"],
}


@pytest.mark.parametrize(
    ("text", "is_error", "kind"),
    [(text, *said) for said, texts in RESULTS.items() for text in texts],
    ids=lambda value: str(value)[:40],
)
def test_what_a_result_says(text, is_error, kind):
    assert read_result(ToolMessage(text, "c", is_error=is_error)) == kind
