# The nodes that can be reached from each start: iceflow run reach -p edges=FILE -p starts=a,b
# With starts=- it answers queries as they arrive on standard input.
app: reach
params: {edges: null, starts: null, output: "-", encoding: utf-8, skip: 0, delimiter: auto,
         header: auto, weights: auto, sides: auto}
flow: "iceflow.apps.reach:build"
