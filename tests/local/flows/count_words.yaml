app: word-count
params: {input: null, output: "-"}          # null: must be given
actors:
  text-to-lines:   {run: "iceflow.io:Lines", with: {path: "${input}"}}
  lines-to-words:  {run: "iceflow.apps.word_count:LinesToWords", from: text-to-lines, instances: 2}
  word-count:      {run: "iceflow.apps.word_count:Count", from: {actor: lines-to-words, link: keyed_partition}, instances: {min: 1, max: 4}}
  collect-results: {run: "iceflow.apps.word_count:Collect", from: word-count, with: {path: "${output}"}}
nodes:                                       # optional
  a: {actors: [text-to-lines, collect-results]}
