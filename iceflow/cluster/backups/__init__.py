"""Backups: copies of an instance's store on other nodes, from which one of those can take the instance over.

The owner numbers its store's commits, and each backup consumes that log. A commit is released only when every current
backup has it. A backup is sent a commit only when the owner, and the backup before it in the plan, have made it
durable. So each copy holds a first part of the commits of the copy before it, and no copy ever has to undo any.

A new backup first fetches the whole store. A move is a new backup that then also gets the instance's files.

    recording   numbering a store's commits, and finding those that a backup may lack after a restart
    messages    what the owner tells a backup
    log         the owner's side: which commits are safe
    feed        the owner's link to one backup
    following   the backup's side
"""
