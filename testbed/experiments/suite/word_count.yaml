# The actors of the bundled word-count, in any numbers.
params: {text: null, splitters: 1, counters: 1}
actors:
  read:    {run: "iceflow.io:Lines", with: {path: "${text}"}}
  split:   {run: "iceflow.apps.word_count:LinesToWords", from: read, instances: "${splitters}"}
  count:   {run: "iceflow.apps.word_count:Count", from: {actor: split, link: keyed_partition}, instances: "${counters}"}
  collect: {run: "iceflow.apps.word_count:Collect", from: count}
