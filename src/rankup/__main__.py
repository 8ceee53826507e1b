"""`python -m rankup`."""

import sys

from rankup.cli.main import main

sys.exit(main())
