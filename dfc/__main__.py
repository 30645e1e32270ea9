import sys

from dfc.cli.main import main

sys.exit(main())
