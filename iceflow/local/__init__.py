"""Running a whole flow on this machine, for `iceflow run` and `Flow.run`.

The process that starts a run is called the *script*, since it is often the user's own. It runs no part of the flow.
It starts one *worker* process for each node, and a forwarder, and starts again whichever of them dies.

- `run.py` sets a run up, and `run_state.py` opens its state directory.
- `supervisor.py` watches the processes, and `progress_line.py` shows their progress.
- `workers/` starts the processes.
- `script/` makes the script's own objects, such as its open files and its pools, work inside a worker.
"""
