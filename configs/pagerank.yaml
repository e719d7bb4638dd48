# The rank of every node: iceflow run pagerank -p edges=FILE
# It stops when the ranks have converged to within -p tolerance=1e-6, or else after exactly -p rounds=20.
app: pagerank
params: {edges: null, damping: 0.85, output: "-", instances: 2, encoding: utf-8, skip: 0, delimiter: auto,
         header: auto, weights: auto, sides: auto}
flow: "iceflow.apps.pagerank:build"
