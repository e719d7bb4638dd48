"""`--param-file` gives the same parameters as `-p`."""


def test_a_file_sets_parameters_and_p_overrides_it_in_any_order(shell):
    shell.write("job.py", "def build(a: str, b: int, c: list[float]):\n    raise ValueError(repr((a, b, c)))")
    shell.write("params.yaml", "a: 007\nb: 1\nc: [0.5, 2]")
    for flags in (["-p", "b=2", "--param-file", "params.yaml"], ["--param-file", "params.yaml", "-p", "b=2"]):
        assert shell.iceflow("check", "job.py", *flags).refusal(2).endswith("ValueError: ('007', 2, [0.5, 2.0])")


def test_a_mistake_in_the_file_is_refused_with_its_line(shell):
    shell.write("params.yaml", "input: book.txt\noutput:")
    refusal = shell.iceflow("check", "word-count", "--param-file", "params.yaml").refusal(2)
    assert refusal.startswith("iceflow: params.yaml:2: the parameter 'output' has no value")
