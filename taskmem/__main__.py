"""The `taskmem` command."""


def main() -> None:
    from taskmem._cli.app import app

    app(prog_name="taskmem")


if __name__ == "__main__":
    main()
