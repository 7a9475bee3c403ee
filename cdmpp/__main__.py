"""Where `cdmpp` and `python -m cdmpp` start. It imports nothing before it can catch Ctrl-C."""


def main() -> None:
    try:
        from cdmpp.interrupts import quiet_interrupts

        with quiet_interrupts():
            from cdmpp import cli

            cli.main(prog_name="cdmpp")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
