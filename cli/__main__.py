import sys

from litekiln.cli.main import main

sys.exit(main())
