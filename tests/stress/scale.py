"""The environment variables that set the length and the random seed of the stress tests."""

import os

IS_LONG = bool(os.environ.get("MXREC_TEST_LONG"))
SEED = int(os.environ.get("MXREC_TEST_SEED", "0"))
