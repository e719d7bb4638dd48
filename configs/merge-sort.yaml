# Sorts lines by code point: iceflow run merge-sort -p input=FILE
app: merge-sort
params: {input: null, output: "-", small: 20000, encoding: utf-8, errors: strict}
dimensions: {path: []}
actors:
  read:   {run: "iceflow.io:Lines", with: {path: "${input}", encoding: "${encoding}", errors: "${errors}"}}
  # For records other than lines of text, use iceflow.apps.merge_sort:Gather here.
  gather: {run: "iceflow.apps.merge_sort:GatherText", from: read}
  split:
    run: "iceflow.apps.merge_sort:Split"
    with: {small: "${small}"}
    instances: 2
    from: [gather, {actor: split.halves, link: partition, feedback: true}]
  unsplit:
    run: "iceflow.apps.merge_sort:Unsplit"
    instances: 2
    from: [split.sorted, {actor: merge, link: direct, feedback: true}]   # direct keeps the result in order
  merge: {run: "iceflow.apps.merge_sort:Merge", instances: 2, from: {actor: unsplit.halves, link: keyed_partition}}
  write: {run: "iceflow.io:Lines", with: {path: "${output}"}, from: unsplit.lines}
