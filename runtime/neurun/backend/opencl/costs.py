"""Times in microseconds, fitted on an H100. Choices come from these, never from a stopwatch."""

STAGE = 1.5  # The least that one more stage adds: waiting for the last one, and fetching its code.
HANDOVER = 0.9  # What a primitive saves by following the last one in the same work-group.
JOINED_PRODUCT = 1.2  # How much longer than its price a product takes on one work-group.
LOAD = 0.4  # A round trip to the shared cache.
BARRIER = 0.15  # One exchange through local memory.
SHUFFLE = 0.02  # One exchange within a warp.
LINE = 0.0012  # For a work-group to touch one more cache line.
QUAD_ACCESS = 0.04  # For each of its work-items to load or store one more quad.
QUAD_ARITHMETIC = 0.005
QUAD_DIVISION = 0.1
TRANSFER_BYTE = 4e-5  # Between the host and the device.

# What each of `tiling`'s features costs on each engine.
_ENGINES = ("scalar", "split tf32", "f16", "wide f16", "int8")
_FEATURES = {
    "tile": (0.67, 0.13, 0.0, 0.0, 0.12),
    "rounds": (0.15, 0.092, 0.15, 0.15, 0.23),
    "iterations": (0.0, 0.097, 0.0045, 0.0045, 0.025),
    "products": (0.0079, 0.02, 0.00099, 0.00198, 0.0),
    "source loads": (0.012, 0.016, 0.025, 0.025, 0.02),
    "guards": (0.0086, 0.0065, 0.0, 0.0, 0.0),
    "weight loads": (0.006, 0.0, 0.0094, 0.0188, 0.0035),
    "source read": (0.029, 0.0095, 0.015, 0.0075, 0.0017),
    "weights read": (0.014, 0.011, 0.011, 0.011, 0.0036),
    "sums": (0.01, 0.067, 0.026, 0.026, 0.032),
    "passes": (0.04, 0.052, 0.11, 0.11, 0.1),
    "all read": (0.098, 0.0, 0.04, 0.04, 0.0097),
    "unrolled products": (0.0, 0.01, 0.0, 0.0, 0.0021),
    "unrolled loads": (0.023, 0.0, 0.0, 0.0, 0.0),
    "split": (5.0, 1.4, 1.4, 1.4, 1.4),
    "partial sums": (1.2, 1.9, 1.3, 1.3, 1.3),
}
PRICES = {engine: {name: row[at] for name, row in _FEATURES.items()} for at, engine in enumerate(_ENGINES)}
