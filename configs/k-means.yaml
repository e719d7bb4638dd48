# Cluster centres after some rounds: iceflow run k-means -p points=FILE -p centers=FILE -p rounds=20
app: k-means
params: {points: null, centers: null, rounds: null, output: "-"}
flow: "iceflow.apps.k_means:main"
