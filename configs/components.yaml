# The connected components of a graph: iceflow run components -p edges=FILE
# With -p changes=FILE in place of that, it keeps them up to date as edges come and go.
app: components
params: {output: "-", instances: 1, encoding: utf-8, skip: 0, delimiter: auto, header: auto, weights: auto, sides: auto}
flow: "iceflow.apps.components:build"
