"""Run the campaign: `python -m benchmarks.campaign`. Its faults and data are simulated. A failed run exits with 1."""

import argparse
import sys
import time
from contextlib import closing

from benchmarks.campaign.judge import Campaign, Judgement
from benchmarks.campaign.tables import fault_table, twin_table
from benchmarks.campaign.twins import Comparison, compare
from benchmarks.campaign.workers import Workers


def run_faults(options: argparse.Namespace) -> int:
    """Print the table of the faults, and return the number of failed runs."""
    runs: list[Judgement] = []
    start = time.process_time()
    with closing(Campaign(options.seed, options.timeout, options.fsdp, options.zero)) as campaign:
        for count, number in enumerate(options.only or range(options.draws), 1):
            for run in campaign.judge(number):
                runs.append(run)
                if run.failed or (options.verbose and run.findings):
                    print(run, flush=True)
            if count % 100 == 0:
                print(f"{count} draws done", file=sys.stderr)
    failed = sum(run.failed for run in runs)
    seconds = campaign.cpu_seconds + time.process_time() - start
    print(fault_table(runs))
    print(f"Failed runs: {failed}. Seed {options.seed}, {seconds:.0f} s of CPU time.\n", flush=True)
    return failed


def run_twins(options: argparse.Namespace) -> int:
    """Print the table of the twins, and return the number of failed pairs."""
    comparisons: list[Comparison] = []
    with Workers(1, options.timeout) as workers:
        for number in options.only or range(options.pairs):
            comparison = compare(options.seed, number, workers)
            comparisons.append(comparison)
            if comparison.failed or options.verbose:
                print(comparison, flush=True)
    failed = sum(comparison.failed for comparison in comparisons)
    print(twin_table(comparisons))
    print(f"Failed pairs: {failed}. Seed {options.seed}, {workers.cpu_seconds:.0f} s of CPU time.")
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.campaign", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--part", choices=("faults", "twins"), help="run just this part")
    parser.add_argument("--draws", type=int, default=1050, help="of faults; each is one faulty and one healthy run")
    parser.add_argument("--pairs", type=int, default=120, help="of twins; each is one guarded and one unguarded run")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="repeat just the draws or pairs so numbered")
    parser.add_argument("--fsdp", type=int, choices=(2, 4), help="run just the faults, sharded over that many ranks")
    parser.add_argument("--zero", type=int, choices=(1, 2, 3), help="run just the faults, under that ZeRO stage")
    parser.add_argument("--timeout", type=float, default=30, help="seconds after which a run counts as hung")
    parser.add_argument("--verbose", action="store_true", help="print the misses that are out of reach, and every pair")
    options = parser.parse_args()
    if options.draws < 1 or options.pairs < 1 or options.timeout <= 0:
        parser.error("--draws, --pairs and --timeout must be above 0")
    if options.fsdp and options.zero:
        parser.error("choose one of --fsdp and --zero")
    if (options.fsdp or options.zero) and options.part == "twins":
        parser.error("the twins run on one rank; leave out --fsdp, --zero or --part")
    failed = 0
    if options.part != "twins":
        failed += run_faults(options)
    if options.part != "faults" and not (options.fsdp or options.zero):
        failed += run_twins(options)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
