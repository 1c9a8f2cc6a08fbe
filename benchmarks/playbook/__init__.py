"""The playbook benchmark. `benchmarks/playbook_bench.py --help` says how to run it."""
