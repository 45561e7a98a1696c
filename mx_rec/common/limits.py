"""The limits and reserved values that all layers share. Kernels compile them in as constants."""

NO_KEY = -1  # the one int64 that is no key: it pads ids, and marks free entries

MAX_DIM = 65536
MAX_KEYS = 2**31 - 1  # of one table on one rank
MAX_IDS = 2**31 - 2  # in one lookup
MAX_ROWS = 2**63 - 1  # in a tier's capacity
MAX_AXIS_COUNT = 8  # of a kernel's tensor; ids have one axis fewer than their rows
MAX_VECTOR_COUNT = 9  # per key: the row and its optimizer state. A user-written optimizer may need them all
