import sys

from unspool_client.cli import main

sys.exit(main())
