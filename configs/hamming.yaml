# The numbers 2^a 3^b 5^c in rising order: iceflow run hamming -p count=100
app: hamming
params: {count: null, output: "-"}
actors:
  one: {run: "iceflow.io:Items", with: {iterable: [1]}}
  fby:
    run: "iceflow.apps.hamming:FollowedBy"
    with: {count: "${count}"}
    from: [{actor: one, to: first}, {actor: merge, to: rest, feedback: true}]
  x2: {run: "iceflow.apps.hamming:Times", with: {factor: 2}, from: fby}
  x3: {run: "iceflow.apps.hamming:Times", with: {factor: 3}, from: fby}
  x5: {run: "iceflow.apps.hamming:Times", with: {factor: 5}, from: fby}
  merge:
    run: "iceflow.apps.hamming:OrderedMerge"
    from: [{actor: x2, to: a}, {actor: x3, to: b}, {actor: x5, to: c}]
  write: {run: "iceflow.io:Lines", with: {path: "${output}"}, from: fby}
