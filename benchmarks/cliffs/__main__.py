"""Varying lengths, large tables, decoding and short calls, each beside its rival."""

import argparse

from benchmarks.cliffs import decoding, lengths, short_calls, sparse
from benchmarks.cliffs.rows import HEADER
from benchmarks.harness import print_header, print_row

ROWS = lengths.ROWS | sparse.ROWS | decoding.ROWS | short_calls.ROWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=ROWS, metavar="name", help=f"any of {', '.join(ROWS)}")
    names = parser.parse_args().names or ROWS
    print_header("Job", *HEADER)
    for name in names:
        for row in ROWS[name]():
            print_row(name, *row.cells())


if __name__ == "__main__":
    main()
