"""How a row of the benchmarks is timed, saved and reported. It knows no op."""
