# The running total of each word in a file that grows: iceflow run running-count -p input=FILE
# If `output` is a file that is not empty, a new run needs -p existing=append or -p existing=replace.
app: running-count
params: {input: null, output: "-", every: 1, encoding: utf-8, errors: strict}
flow: "iceflow.apps.running_count:build"
