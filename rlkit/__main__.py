"""`python -m rlkit`, the same as the `rlkit` command."""

from rlkit.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
