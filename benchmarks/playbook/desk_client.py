"""Send one command to the desk, and print its answer. It imports almost nothing, so that it starts fast."""

import os
import socket
import sys

READS_INPUT = ("sh", "answer", "reply")


def main() -> int:
    words = [os.fsencode(word) for word in (os.environ["DESK_KEY"], *sys.argv[1:])]
    if sys.argv[1:] and sys.argv[1] in READS_INPUT:
        words.append(sys.stdin.buffer.read())
    try:
        with socket.create_connection(("127.0.0.1", int(os.environ["DESK_PORT"]))) as connection:
            connection.sendall(b"\0".join(words))
            connection.shutdown(socket.SHUT_WR)
            answer = connection.makefile("rb").read()
    except ConnectionError:
        answer = b""
    if not answer:
        sys.exit("The desk is not running. Stop, and report this.")
    sys.stdout.buffer.write(answer[1:])
    return int(answer[:1])


if __name__ == "__main__":
    sys.exit(main())
