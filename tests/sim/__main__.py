"""`python -m tests.sim FIRST [END]`: run one seed and tell its story, or the seeds from FIRST up to END."""

import argparse
import logging
import sys
import time
import traceback

from tests.sim import seeds as fixed
from tests.sim.changing import seeds as changing
from tests.sim.failover import seeds as failover
from tests.sim.flows import elastic


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description="Run seeds of the simulator.")
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?", help="the first seed that is not run")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--elastic", action="store_true", help="flows that are rescaled and drained as they run")
    kinds.add_argument("--changing", action="store_true", help="flows that are stopped, upgraded and restored")
    kinds.add_argument("--failover", action="store_true", help="the same, with backups, while hosts are lost")
    arguments = parser.parse_args()
    modules = {"elastic": elastic, "changing": changing, "failover": failover}
    kind = next((kind for kind in modules if getattr(arguments, kind)), None)
    run_seed, flag = (fixed.run_seed, "") if kind is None else (modules[kind].run_seed, f" --{kind}")
    if arguments.end is None:
        run = run_seed(arguments.first)
        print(*run.story, f"{run.commits} commits, digest {run.digest:08x}", sep="\n")
        return 0
    logging.disable(logging.WARNING)
    seeds, started = range(arguments.first, arguments.end), time.process_time()
    failed = commits = lost = 0
    for seed in seeds:
        try:
            run = run_seed(seed)
            commits, lost = commits + run.commits, lost + run.lost_commits
        except Exception as error:
            failed += 1
            summary = traceback.format_exception_only(error)[0].splitlines()[0][:200]
            print(f"seed {seed}: {summary}\n    {fixed.replay_command(seed)}{flag}", flush=True)
    seconds = time.process_time() - started
    print(f"{len(seeds)} seeds, {failed} failed; {commits} commits, {lost} lost in power cuts; {seconds:.1f} s of CPU")
    return 1 if failed else 0


sys.exit(main())
