# Every pair of nodes that a path joins, with its shortest length: iceflow run closure -p edges=FILE
app: closure
params: {edges: null, output: "-", encoding: utf-8, skip: 0, delimiter: auto,
         header: auto, weights: auto, sides: auto}
dimensions: {i: 0, l: 1}                    # what an edge enters with
actors:
  edges:
    run: "iceflow.apps.edges:Edges"
    with: {path: "${edges}", encoding: "${encoding}", skip: "${skip}", delimiter: "${delimiter}",
           header: "${header}", weights: "${weights}", sides: "${sides}"}
  dup-elim:
    run: "iceflow.apps.closure:DupElim"
    instances: 2
    from:
      - {actor: edges, link: keyed_partition}
      - {actor: join, link: keyed_partition, feedback: true}
  join:
    run: "iceflow.apps.closure:Join"
    instances: 2
    from:
      - {actor: dup-elim.left, to: left, link: keyed_partition}
      - {actor: dup-elim.right, to: right, link: keyed_partition}
  write: {run: "iceflow.io:Lines", with: {path: "${output}"}, from: dup-elim.rows}
