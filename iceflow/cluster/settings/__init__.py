"""Live settings: how an admin's new values reach every node, and stay in force.

An admin signs an *assignment*, which gives some settings new values under one version, and hands it to each node that
is up. Nodes put the assignments that are in force into the flowgraph, from which the others get them. For each setting
the highest version wins, so the order of arrival makes no difference. The coordinator has no part in any of this.

    assignments   signing and verifying them, and their entries in the flowgraph
    messages      the questions that are put to nodes, and their answers
    values        the values of one node, and exporting them for another run
    sharing       a node's side: taking assignments from admins and from other nodes
    changing      the admin's side
"""
