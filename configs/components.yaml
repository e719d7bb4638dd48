# The connected components of a graph whose edges come and go: iceflow run components -p changes=FILE
app: components
params: {changes: null, output: "-", instances: 1}
flow: "iceflow.apps.components:build"
