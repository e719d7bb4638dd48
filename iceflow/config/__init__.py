"""Loads the TARGET of a command, with its `-p` parameters, into a program.

A target is a Python file, a YAML config, or the name of a bundled config. Start reading at `target`. Every mistake
becomes a `ConfigError` that begins with the user's file and line.

- `draft` and `user_code` load Python files, and call their `build` or `@ice.program`.
- `yaml_tree` parses YAML, `yaml_config` reads a config's top level, and `yaml_actors` its `actors`.
- `scope` expands `${name}`. `iceflow.model.parameters` converts values to the types that the code asks for.
- `param_file` reads and writes the file of `--param-file`.
- `failover` reads the value of `--failover`, and writes the flags that pass it on to a daemon.
"""
