import sys

from fedfit.cli import main

sys.exit(main())
