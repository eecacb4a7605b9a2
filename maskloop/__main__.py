import sys

from maskloop.cli import main

sys.exit(main())
