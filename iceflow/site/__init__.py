"""`iceflow site`: turns one YAML file of hosts and links into a directory for each host. It only writes files.

Start reading at `writing`, which checks everything before it changes anything.

- `description` reads the site's file. It leaves the links to `network`, and the daemons' `options` to `node_options`.
- `flow` loads the target, checks that the hosts can run it, and finds the files that they need.
- `units` makes a host's systemd units, `nfd` its routes, and `installer` the script that puts all in place.
- `keys` issues and renews keys, and `generated` keeps track of the other files, so that no edit of a user is lost.
"""
