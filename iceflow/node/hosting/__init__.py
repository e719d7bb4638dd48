"""Carrying out the plan on one node.

duties    what the plan asks of the node, for each instance
host      starting and stopping the tasks for those duties
opening   what happens to a store when its owner opens it
"""
