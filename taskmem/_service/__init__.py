"""A memory's operations, such as storing a run or recalling advice, built from the pieces in `_core`."""
