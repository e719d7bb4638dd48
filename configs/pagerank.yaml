# The rank of every node after some rounds: iceflow run pagerank -p edges=FILE -p rounds=20
app: pagerank
params: {edges: null, rounds: null, damping: 0.85, output: "-", encoding: utf-8, skip: 0, delimiter: auto,
         header: auto, weights: auto, sides: auto}
flow: "iceflow.apps.pagerank:build"
