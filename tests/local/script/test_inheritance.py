"""What a worker inherits from the script that starts it, and how it exits."""

import gzip
import json
import lzma
import textwrap
import zipfile

import pytest

PRELUDE = """
import json, os, random, signal, sys, threading, time
import iceflow as ice

def mapped(fn, count=4, workers=2, **options):
    numbers = ice.Flow("job").source(ice.io.Items(range(count)), instances=workers)
    return [value for _, value in sorted(numbers.map(lambda n: (n, fn(n))).collect(workers=workers, **options))]

def is_first_time(mark):
    first = not os.path.exists(mark)
    open(mark, "w").close()
    return first
"""

# A script that has used Polars, and whose steps use it, gets workers that are new interpreters.
STARTS = {
    "forked": "def used(value): return value\n",
    "fresh": """
import polars

def used(value):
    assert polars.DataFrame({"key": [1, 2] * 500}).group_by("key").len().height == 2
    return value

used(0)
""",
}
both_starts = pytest.mark.parametrize("start", STARTS)


def script(shell, code, start="forked"):
    return shell.python(PRELUDE + STARTS[start] + textwrap.dedent(code)).finish()


def printed(shell, code, start="forked"):
    run = script(shell, code, start)
    assert run.err == ""
    return [json.loads(line) for line in run.out.splitlines()]


@both_starts
def test_seeded_draws_differ_between_workers_and_runs_and_repeat_with_the_seed(shell, start):
    code = """
        import numpy

        def seed():
            global own, modern, legacy
            random.seed(1)
            numpy.random.seed(2)
            own, modern, legacy = random.Random(3), numpy.random.default_rng(4), numpy.random.RandomState(5)
            legacy.normal()  # which keeps a second number for the next call

        def draw(_):
            return used([random.random(), numpy.random.random(), own.random(), modern.random(), legacy.normal()])

        seed()
        print(json.dumps([draw(n) for n in range(2)]))
        seed()
        print(json.dumps(mapped(draw)), json.dumps(mapped(draw)), sep="\\n")
        seed()
        print(json.dumps(mapped(draw)))
    """
    plain, first, second, first_again = printed(shell, code, start)
    assert len({number for draws in first + second for number in draws}) == 8 * 5
    assert first == first_again and first[:2] == plain


def test_a_restarted_worker_draws_new_numbers_but_items_repeat_theirs(shell):
    code = """
        for_items, for_step = random.Random(1), random.Random(2)

        def items():
            for n in range(6):
                if n == 3 and is_first_time("killed"):
                    while len(open("out").readlines()) < 3:
                        time.sleep(0.01)
                    os.kill(os.getpid(), signal.SIGKILL)
                yield for_items.random()

        open("out", "w").close()
        flow = ice.Flow("job")
        flow.source(ice.io.Items(items())).map(lambda item: [item, for_step.random()]).sink(ice.io.Jsonl("out"))
        flow.run()
        again = random.Random(1)
        print([again.random() for _ in range(6)])
    """
    expected = json.loads(script(shell, code).out)
    items, draws = zip(*map(json.loads, shell.read("out").splitlines()), strict=True)
    assert list(items) == expected and len(set(draws)) == 6


@both_starts
def test_a_step_takes_locks_that_other_threads_hold_and_uses_pools_that_the_script_used(shell, start):
    code = """
        import multiprocessing.pool
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

        fork = multiprocessing.get_context("fork")
        executors = [ProcessPoolExecutor(1, fork), ThreadPoolExecutor(1)]
        pools = [fork.Pool(1), multiprocessing.pool.ThreadPool(1)]
        lock, reentrant, holding = threading.Lock(), threading.RLock(), threading.Event()

        def powers(n):
            with lock, reentrant:
                found = [e.submit(pow, n, 2).result() for e in executors] + [p.apply(pow, (n, 3)) for p in pools]
            return used(found)

        def hold():
            with lock, reentrant:
                holding.set()
                time.sleep(600)

        powers(1)
        threading.Thread(target=hold, daemon=True).start()
        holding.wait()
        print(mapped(powers))
        print([executors[0].submit(abs, -1).result(), pools[0].apply(abs, (-2,))])
    """
    in_steps, afterwards = (json.loads(line) for line in script(shell, code, start).out.splitlines())
    assert in_steps == [[n**2, n**2, n**3, n**3] for n in range(4)] and afterwards == [1, 2]


@both_starts
def test_the_scripts_files_get_every_line_once_and_whole(shell, start):
    code = """
        import gzip, logging.handlers, lzma

        files = [open("plain", "w"), gzip.open("packed.gz", "wt"), lzma.open("packed.xz", "wt")]
        log = logging.getLogger("mine")
        log.addHandler(logging.handlers.MemoryHandler(10_000, target=logging.FileHandler("log")))
        log.setLevel(logging.INFO)

        def note(text):
            for file in files:
                print("line", text, file=file)
            log.info("line %s", text)

        note("first")
        mapped(lambda n: note(n if n else used(n)), 3000)
        note("last")
        for file in files:
            file.close()
    """
    assert script(shell, code, start).err == ""
    expected = sorted(f"line {text}" for text in ["first", *range(3000), "last"])
    for name, opener in {"plain": open, "packed.gz": gzip.open, "packed.xz": lzma.open, "log": open}.items():
        with opener(shell.directory / name, "rt") as file:
            lines = file.read().splitlines()
        assert sorted(lines) == expected
        assert name == "log" or (lines[0], lines[-1]) == ("line first", "line last")


@both_starts
def test_a_worker_closes_its_own_files_and_runs_its_own_exit_handlers_only(shell, start):
    code = """
        import atexit, functools, gzip, tempfile, zipfile

        atexit.register(print, "the script ends")
        kept = tempfile.TemporaryDirectory()

        @functools.cache
        def mine():
            packed = gzip.open("packed.gz", "wt")
            atexit.register(packed.write, "the worker ends\\n")
            return packed, zipfile.ZipFile("archive.zip", "w"), tempfile.TemporaryDirectory()

        def note(n):
            mine()[0].write(f"{n}\\n")
            mine()[1].writestr(str(used(n)), "text")

        mapped(note, 3, workers=1)
        print(os.path.isdir(kept.name))
        kept.cleanup()
    """
    assert script(shell, code, start).out == "True\nthe script ends\n"
    assert gzip.decompress((shell.directory / "packed.gz").read_bytes()) == b"0\n1\n2\nthe worker ends\n"
    with zipfile.ZipFile(shell.directory / "archive.zip") as archive:
        assert archive.namelist() == ["0", "1", "2"]


def test_a_file_that_cannot_be_flushed_at_exit_fails_the_run(shell):
    code = """
        opened = []
        try:
            mapped(lambda n: opened.append(open("/dev/full", "w")) or opened[0].write("text"), 1, workers=1)
        except ice.FlowError as error:
            print(error)
    """
    assert "/dev/full" in (message := script(shell, code).out) and "No space left" in message


def test_a_restarted_worker_reads_the_scripts_open_file_from_where_the_script_was(shell):
    shell.write("numbers", "".join(f"{n}\n" for n in range(20_000)))
    code = """
        def number(line):
            if int(line) == 15_000 and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            return int(line)

        file = open("numbers")
        next(file)
        print(ice.Flow("job").source(ice.io.Items(file)).map(number).collect() == list(range(1, 20_000)))
    """
    assert script(shell, code).out == "True\n"


@both_starts
def test_prints_reach_a_stream_that_replaces_standard_output_as_in_a_notebook(shell, start):
    code = """
        import contextlib, io

        with contextlib.redirect_stdout(io.StringIO()) as shown:
            mapped(lambda n: print("step", used(n)))
        print(json.dumps(sorted(shown.getvalue().splitlines())))
    """
    assert printed(shell, code, start) == [[f"step {n}" for n in range(4)]]


def test_a_new_interpreter_has_the_scripts_classes_and_its_changes_to_its_own_modules(shell):
    shell.write("settings.py", "print('\"imported\"')\nfactor = 1\ndef scaled(n): return n * factor")
    code = """
        import dataclasses, settings

        @ice.record
        @dataclasses.dataclass
        class Point:
            x: int

        class Mine(Exception): ...

        def fail(n):
            raise Mine(used(n))

        settings.factor = 10
        print(json.dumps(mapped(lambda n: Point(settings.scaled(used(n)))) == [Point(10 * n) for n in range(4)]))
        print(len(set(mapped(lambda n: used(hash("text"))))))
        try:
            mapped(fail)
        except ice.FlowError as error:
            print(json.dumps(type(error.__cause__) is Mine and "raise Mine(used(n))" in str(error)))
    """
    assert printed(shell, code, "fresh") == ["imported", True, 1, True]


def test_a_target_that_uses_polars_when_it_is_loaded_survives_a_killed_worker_and_ctrl_c(shell):
    code = """
        def step(n):
            if n == 1 and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            return used(n)

        def build():
            flow = ice.Flow("job")
            flow.source(ice.io.Lines("in", follow=True)).map(int).map(step).sink(ice.io.Lines("out"))
            return flow
    """
    shell.write("in", "0\n1\n2\n")
    run = shell.run(shell.write("job.py", PRELUDE + STARTS["fresh"] + textwrap.dedent(code)))
    run.until(lambda: shell.read("out") == "0\n1\n2\n")
    run.interrupt()
    assert run.finish(130).err == "iceflow: node 'worker-1' was ended by SIGKILL; starting it again\n"


def test_a_thread_that_keeps_writing_neither_blocks_a_step_nor_is_written_twice(shell):
    code = """
        file, running = open("both", "w"), True

        def chatter():
            n = 0
            while running:
                file.write(f"thread {(n := n + 1)}\\n")

        (thread := threading.Thread(target=chatter)).start()
        mapped(lambda n: file.write(f"step {n}\\n"), 8, workers=4)
        running = False
        thread.join()
        file.close()
    """
    script(shell, code)
    lines = shell.read("both").splitlines()
    assert len(set(lines)) == len(lines) and {f"step {n}" for n in range(8)} < set(lines)


def test_a_flow_that_cannot_be_copied_to_a_new_interpreter_still_runs_in_a_fork(shell):
    code = """
        class Unloadable:
            def __reduce__(self):
                return int, ("no number",)

        thing = Unloadable()
        print(mapped(lambda n: thing and polars and n))
        print(ice.Flow("job").source(ice.io.Items(n for n in range(3))).map(lambda n: polars and n).collect())
    """
    assert printed(shell, code, "fresh") == [[0, 1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize(
    ("start", "items", "words"),
    [
        ("forked", "(inbox.get() for _ in range(3))", "in the step or in an actor's on_start"),
        ("fresh", "(used(n) for n in range(3))", "cannot pickle 'generator' object"),
    ],
    ids=["a queue that a thread feeds", "Polars behind a generator"],
)
def test_waiting_for_a_thread_that_only_the_script_has_fails_with_the_cause(shell, start, items, words):
    code = f"""
        import queue

        inbox = queue.Queue()
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        try:
            ice.Flow("job").source(ice.io.Items({items})).collect()
        except ice.FlowError as error:
            print(error)
    """
    message = script(shell, code, start).out
    assert "waits for a thread" in message and words in message and "script.py" in message
