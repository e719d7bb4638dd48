# Train a linear classifier and test it: iceflow run svm -p train=FILE -p test=FILE -p rounds=10
app: svm
params: {train: null, test: null, rounds: null, output: "-"}
flow: "iceflow.apps.svm:main"
