"""Live settings in the workers of a script."""

from tests.local.script.test_inheritance import both_starts, printed


@both_starts
def test_a_workers_threads_see_a_new_value_and_the_next_run_does_not(shell, start):
    code = """
        import subprocess
        from concurrent.futures import ThreadPoolExecutor

        flow = ice.Flow("job")
        factor = flow.setting("factor", 1)

        def read(n):
            if is_first_time("set"):
                command = [sys.executable, "-m", "iceflow", "set", "job", "factor=7", "--state", "state"]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            with ThreadPoolExecutor(1) as pool:
                return used(pool.submit(lambda: factor.value).result())

        seen = flow.source(ice.io.Items([0])).map(read).map(lambda first: [first, factor.value], name="later")
        print(json.dumps([*seen.collect(workers=2, state="state"), *seen.collect(workers=2), factor.value]))
    """
    assert printed(shell, code, start) == [[[7, 7], [1, 1], 1]]
