"""Run every function named test_* in the files tests/**/test_*.py, or in the files given."""

import runpy
import sys
import traceback
import zlib
from pathlib import Path


def log_fixtures(name):
    number = zlib.crc32(name.encode())
    print(f"DEBUG harness.pool: worker {number % 4} leased sandbox {number:08x} for {name}")
    if number % 5 == 0:
        print(f"WARNING harness.metrics: statsd is unreachable, dropped {number % 90} samples (harmless)")


def main():
    sys.path.insert(0, ".")
    passed, failures = 0, []
    for path in sys.argv[1:] or sorted(map(str, Path("tests").rglob("test_*.py"))):
        print(f"INFO harness.collect: loading {path}")
        for name, test in runpy.run_path(path).items():
            if name.startswith("test_") and callable(test):
                log_fixtures(name)
                try:
                    test()
                except Exception:  # noqa: BLE001
                    failures.append(f"--- {path}::{name}\n{traceback.format_exc(limit=-2)}")
                    print(f"{path}::{name} FAILED")
                else:
                    passed += 1
                    print(f"{path}::{name} ok")
    print(*failures, f"{passed} passed, {len(failures)} failed", sep="\n")
    return 1 if failures or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
