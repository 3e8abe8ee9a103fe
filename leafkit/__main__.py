"""`python -m leafkit` is the `leafkit` command."""

from leafkit.cli import main

raise SystemExit(main())
