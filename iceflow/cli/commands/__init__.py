"""The subcommands of `iceflow`.

All these modules are loaded for every command, `--help` included. So each command imports the engine inside its
function, and only the parts that it needs. A command's docstring is its help text.
"""
