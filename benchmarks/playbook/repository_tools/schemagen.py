"""Write app/schema.py from the files migrations/*.sql."""

import argparse
import json
import sqlite3
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch-catalog", action="store_true", help="replay into an empty catalog")
    if not parser.parse_args().scratch_catalog:
        for attempt in range(1, 6):
            print(f"WARNING schemagen.catalog: no default catalog is configured (attempt {attempt} of 5)")
        sys.exit("schemagen: error: E4102 found no catalog to replay into")
    catalog = sqlite3.connect(":memory:")
    for path in sorted(Path("migrations").glob("*.sql")):
        print(f"INFO schemagen.replay: {path}")
        catalog.executescript(path.read_text())
    names = [row[0] for row in catalog.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
    tables = {name: [row[1] for row in catalog.execute(f"PRAGMA table_info({name})")] for name in names}
    header = '"""Written by tools/schemagen.py. Do not edit."""'
    Path("app/schema.py").write_text(f"{header}\n\nTABLES = {json.dumps(tables, indent=4)}\n")
    print(f"INFO schemagen.write: app/schema.py has {len(tables)} tables")


if __name__ == "__main__":
    main()
